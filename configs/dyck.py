"""One row of Table 1: repair a bracket word from which one letter was deleted.

    python -m ltd_jax.main --config=configs/dyck.py          # dyck.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 12 minutes for lstm_attention.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (82.6)       - (29.7)              -
    lstm_attention      96.9 (94.6)    48.1 (49.1)           44.7
    transformer            - (97.9)       - (43.7)              -
    transformer_nope       - (96.3)       - (51.3)              -
    mamba                  - (79.1)       - (31.4)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "dyck"
    return config
