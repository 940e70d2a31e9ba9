"""One row of Table 1: keep each letter that occurs an odd number of times.

    python -m ltd_jax.main --config=configs/odd.py          # odd.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 12 minutes for lstm_attention.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (66.5)       - (57.3)              -
    lstm_attention     34.2‡ (70.7)   11.4‡ (37.6)           41.8
    transformer            - (62.2)       - (23.9)              -
    transformer_nope       - (80.0)       - (32.7)              -
    mamba                  - (15.3)        - (4.7)              -

A dash marks a cell that has not run. ‡ marks a run that only matches a trivial rule.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "odd"
    return config
