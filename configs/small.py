"""All 45 cells of Table 1 at a third of the paper's lengths, for a CPU.

    python -m ltd_jax.main --config=configs/small.py

Time: about 20 minutes on 2 cores.
Expected: means of 90.1 in distribution and 27.3 out of it. analysis/small.html has each cell.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.tuned = "small"

    config.data.validation_size = 500
    config.data.test_size = 4_000
    config.data.max_padding = 4
    config.data.max_gap, config.data.test_gap = 4, 12
    config.data.max_length, config.data.test_length = 8, 12

    config.train.steps = 2_400
    config.train.batch_size = 64
    config.train.buckets = 2
    config.train.validations = 12
    return config
