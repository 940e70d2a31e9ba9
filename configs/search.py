"""The Bayesian search that tunes paper.py: 24 trials of each model on each task, in 6 rounds.

    python -m ltd_jax.main --config=configs/search.py
    python -m ltd_jax.main --config=configs/paper.py --config.tuned=runs/search

Time: about 16 times the training steps of paper.py, with both larger and smaller models. It needs an
accelerator, and is not measured on one. --config.search.minutes=60 sets a time budget.
Expected: runs/search/tuned.json, with one shape per model and its rates for each task.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("paper")
    config.search.trials = 24
    config.search.optimizers = "adamw", "soap", "muon"
    config.search.curriculum_fractions = 0.0, 0.1, 0.25, 0.5
    return config
