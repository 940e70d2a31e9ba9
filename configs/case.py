"""One row of Table 1: swap the case of each letter.

    python -m ltd_jax.main --config=configs/case.py          # case.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 2 minutes for lstm_attention, 12 minutes for
transformer_nope.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (97.6)       - (35.7)              -
    lstm_attention      99.8 (99.9)    33.7 (87.7)            5.8
    transformer            - (98.5)       - (55.0)              -
    transformer_nope   100.0 (99.1)    50.8 (62.9)           15.8
    mamba                  - (99.1)       - (86.4)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "case"
    return config
