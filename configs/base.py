"""One row of Table 1: copy the target.

    python -m ltd_jax.main --config=configs/base.py          # base.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 2 minutes for lstm_attention, 7 minutes for
transformer_nope.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (98.3)       - (35.8)              -
    lstm_attention      99.7 (99.9)    50.6 (83.5)            5.8
    transformer            - (99.3)       - (46.4)              -
    transformer_nope   100.0 (99.3)    64.5 (57.7)            8.6
    mamba                  - (96.2)       - (57.0)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "base"
    return config
