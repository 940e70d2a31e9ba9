"""One row of Table 1: find the unit that the target repeats.

    python -m ltd_jax.main --config=configs/period.py          # period.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 3 minutes for lstm_attention, 15 minutes for
transformer_nope.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (91.0)       - (34.5)              -
    lstm_attention      99.2 (99.5)    96.8 (94.6)           10.1
    transformer            - (98.9)       - (68.2)              -
    transformer_nope    99.6 (99.5)    91.4 (65.1)           17.7
    mamba                  - (98.3)       - (68.8)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "period"
    return config
