"""One row of Table 1: sort the target's letters.

    python -m ltd_jax.main --config=configs/sort.py          # sort.py:mamba for one model

Time: hours on a laptop (an estimate). Measured on one CPU core: 3 minutes for lstm_attention, 9 minutes for
transformer_nope.
Expected: exact match in percent, with the paper's in parentheses.

                                 in            ood million tokens
    lstm                   - (99.4)       - (81.9)              -
    lstm_attention      99.9 (99.9)    65.7 (87.6)           11.5
    transformer            - (99.9)       - (75.8)              -
    transformer_nope    99.8 (99.9)    98.9 (97.4)           11.5
    mamba                  - (95.6)       - (53.0)              -

A dash marks a cell that has not run.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.task = "sort"
    return config
