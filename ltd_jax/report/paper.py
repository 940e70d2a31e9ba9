"""Constants from the paper: its Table 1, and the order of its tasks and models."""

import dataclasses
import functools
import io
from importlib import resources

import pandas as pd

from ltd_jax.config.schema import DataSettings

TITLE = "It Depends: Understanding Why Models Struggle with Long-Range Dependencies"
# The paper states no minimum target length, so comparisons with it also report `in` from this length up.
MIN_LONG_TARGET_LENGTH = 17


@functools.cache
def load_table1() -> dict[tuple[str, str], dict[str, float]]:
    """Map each (task, model) to the paper's `in` and `ood` accuracy, in percent."""
    csv_bytes = resources.files("ltd_jax.report").joinpath("paper_table1.csv").read_bytes()
    return pd.read_csv(io.BytesIO(csv_bytes), index_col=["task", "model"]).to_dict("index")


TASKS = tuple(dict.fromkeys(task for task, _ in load_table1()))
MODELS = tuple(dict.fromkeys(model for _, model in load_table1()))


def has_same_data(data: DataSettings) -> bool:
    """Return whether `data` has the paper's settings, ignoring `data.seed`, which keeps the distribution."""
    return dataclasses.replace(data, seed=DataSettings().seed) == DataSettings()
