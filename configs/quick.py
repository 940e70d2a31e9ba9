"""A small version of the paper's experiment: two models on two tasks, with short strings.

    python -m ltd_jax.main --config=configs/quick.py

Time: about 90 s on 2 cores.
Expected: about 96% (`lstm`) and 100% in distribution. Only `lstm` generalizes to longer gaps, and
neither model generalizes to longer targets.
"""

import ltd_jax


def get_config():
    config = ltd_jax.default_config()
    config.task = "base,rev"
    config.model.name = "lstm,lstm_attention"
    config.tuned = "quick"

    config.data.train_size = 50_000
    config.data.validation_size = 500
    config.data.test_size = 4_000
    config.data.max_padding = 4
    config.data.max_gap, config.data.test_gap = 4, 12
    config.data.max_length, config.data.test_length = 6, 10

    config.train.steps = 2_000
    config.train.batch_size = 64
    config.train.buckets = 2
    config.train.validations = 10
    return config
