"""Table 1: nine tasks by five models, at the paper's data sizes and with its objective.

    python -m ltd_jax.main --config=configs/paper.py

Time: 45 runs of at most 47M tokens each. By extrapolation from short trials, about 20 hours of one CPU core.
Not measured on an accelerator.
Expected: over the 14 cells that have run, means of 94.8 in distribution and 51.1 out of it. The paper has
97.2 and 63.9 for the same cells. analysis/README.md has each cell.
"""

import ltd_jax


def get_config():
    config = ltd_jax.default_config()
    config.task = "base,rev,even,odd,sort,pal,case,period,dyck"
    config.train.steps, config.train.batch_size = 16_000, 64
    config.train.validations = 32
    config.train.early_stopping = True
    return config
