"""The config that made this workdir. Like the workdir, it never changes."""

import ltd_jax


def get_config():
    config = ltd_jax.default_config()
    config.tuned = "none"
    config.model.width, config.model.layers = 8, 1
    config.data.update(train_size=400, validation_size=40, test_size=40, alphabet_size=4)
    config.data.update(max_padding=3, max_gap=3, test_gap=5, max_length=3, test_length=5)
    config.train.update(steps=200, batch_size=16, buckets=1, validations=2, learning_rate=0.02)
    config.train.checkpoint_every = 100
    config.model.name, config.train.optimizer = "lstm", ["adamw", "muon", "soap"]
    config.train.curriculum_fraction, config.train.early_stopping = 0.75, True
    return config
