"""One row of Table 1: copy a target of even length, and reverse one of odd length.

    python -m ltd_jax.main --config=configs/even.py          # even.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 2 minutes for lstm_attention.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (99.7)       - (34.2)              -
    lstm_attention     100.0 (99.1)    19.6 (36.0)            5.8
    transformer            - (99.5)       - (34.5)              -
    transformer_nope       - (99.7)       - (35.8)              -
    mamba                  - (61.8)       - (20.9)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "even"
    return config
