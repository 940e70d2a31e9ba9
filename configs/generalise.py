"""`pointer` against the paper's five models, on the strings of small.py, with loss on the completion.

    python -m ltd_jax.main --config=configs/generalise.py

Time: about 15 minutes on 2 cores.
Expected: a mean of 81.7 out of distribution for pointer (over 3 seeds), and at most 54.3 for the other
models. docs/generalisation.md has the tables.
"""

import ltd_jax


def get_config():
    config = ltd_jax.get_config("small")
    config.model.name += ",pointer"
    config.tuned = "generalise"

    config.train.loss = "completion"
    config.train.steps = 1_500
    config.train.validations = 5
    return config
