"""One row of Table 1: restore a palindrome from which one letter was deleted.

    python -m ltd_jax.main --config=configs/pal.py          # pal.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 12 minutes for lstm_attention.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (94.4)       - (33.0)              -
    lstm_attention      98.8 (99.9)    10.2 (37.5)           44.7
    transformer            - (99.0)       - (34.4)              -
    transformer_nope       - (99.3)       - (46.1)              -
    mamba                  - (87.3)       - (29.5)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "pal"
    return config
