"""Five models on three tasks at half the paper's lengths, sized for a free Colab GPU.

    python -m ltd_jax.main --config=configs/colab.py

Time: an estimated 30 minutes on a T4 (432M tokens, 1.3 PFLOP, float32). Not measured.
Expected: not measured. small.py is the most similar config with published results.
"""

import ltd_jax


def get_config():
    config = ltd_jax.default_config()
    config.task = "base,rev,sort"
    config.tuned = "none"

    config.data.validation_size = 2_000
    config.data.max_padding = 8
    config.data.max_gap, config.data.test_gap = 8, 24
    config.data.max_length, config.data.test_length = 12, 20

    config.model.layers = 3
    config.train.steps = 9_000
    config.train.buckets = 2
    return config
