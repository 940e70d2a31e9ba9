"""One row of Table 1: reverse the target.

    python -m ltd_jax.main --config=configs/rev.py          # rev.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 2 minutes for lstm_attention, 8 minutes for
transformer_nope.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (98.7)       - (37.9)              -
    lstm_attention     99.9 (100.0)    12.1 (52.8)            5.8
    transformer            - (99.5)       - (34.0)              -
    transformer_nope  100.0 (100.0)    61.0 (45.2)           10.1
    mamba                  - (93.8)       - (51.9)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "rev"
    return config
