"""Lays out a table of tasks by models."""

from collections.abc import Sequence
from typing import Any

from ltd_jax.report.content.elements import EMPTY_CELL, MAX_MODEL_COLUMNS, TableCell


def get_pivot_fields(
    task_headings: dict[str, TableCell],
    model_headings: dict[str, TableCell],
    cells: dict[tuple[str, str], list[TableCell]],
    measures: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the layout fields of a `Table` of tasks by models, transposed if there are too many models.

    `cells` maps (task, label) to one cell for each of `measures`, or to a single cell if there are none.
    """
    row_name, row_headings, column_headings = "task", task_headings, model_headings
    if len(model_headings) > max(MAX_MODEL_COLUMNS, len(task_headings)):
        row_name, row_headings, column_headings = "model", model_headings, task_headings
        cells = {(label, task): measure_cells for (task, label), measure_cells in cells.items()}
    empty_cells = [EMPTY_CELL] * max(len(measures), 1)
    fields = {
        "columns": [row_name, *(heading.text for heading in column_headings.values())],
        "rows": [
            [heading, *(cell for column in column_headings for cell in cells.get((row, column), empty_cells))]
            for row, heading in row_headings.items()
        ],
        "label_column_count": 1,
    }
    if measures:
        fields["columns"] = [row_name, *list(measures) * len(column_headings)]
        spans = [(heading, len(measures)) for heading in column_headings.values()]
        fields["column_groups"] = [(EMPTY_CELL, 1), *spans]
    return fields
