"""Builds the table of each model's size and cost."""

import math
from collections.abc import Sequence

import pandas as pd

from ltd_jax.report.content.elements import Table, TableCell
from ltd_jax.report.formatting import format_magnitude, format_range
from ltd_jax.report.statistics.comparisons import group_by_label
from ltd_jax.report.statistics.marks import get_marks
from ltd_jax.report.statistics.seed_groups import SeedGroup

_UNKNOWN = "-"
_COLUMNS = ("layers", "parameters", "state", "state per token", "tokens", "tokens/s")


def build_model_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate each label of `groups`, with ranges over its runs. The CSV has one row per run."""
    values = pd.DataFrame(
        [
            (
                group.task,
                group.label,
                record.seed,
                group.layer_count,
                record.param_count,
                record.resources.state_size,
                record.resources.state_size_per_token,
                record.token_count,
                record.resources.tokens_per_second,
                record.resources.group_size,
            )
            for group in groups
            for record in group.records
        ],
        columns=["task", "model", "seed", *_COLUMNS, "group size"],
    )
    rows = []
    for label, label_groups in group_by_label(groups).items():
        runs = values[values["model"] == label]
        statuses = {group.tuning_status for group in label_groups}
        texts = [
            label + get_marks(label_groups),
            statuses.pop() if len(statuses) == 1 else "partly tuned",
            *(_format_values(runs[column]) for column in _COLUMNS),
        ]
        rows.append(list(map(TableCell, texts)))
    caption = (
        "Ranges are over runs, and - is unknown. The state is the numbers that generation keeps for one "
        "sequence: a fixed part, and a part for each token so far."
    )
    if any(group.is_trained for group in groups):
        caption += " Tokens are those used in training. Throughput is per run, and depends on the machine."
    if (max_group_size := values["group size"].astype(float).max()) > 1:
        caption += f" Up to {max_group_size:.0f} runs shared a device."
    columns = ["model", "settings", *_COLUMNS]
    return Table("models", "Size and cost", caption, columns, rows, values.convert_dtypes())


def _format_values(values: pd.Series) -> str:
    known_values = list(filter(math.isfinite, values.astype(float)))
    return format_range(known_values, format_magnitude) if known_values else _UNKNOWN
