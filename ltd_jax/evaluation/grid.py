"""Evaluates a trained model on a grid of target lengths, paddings and gaps."""

import logging
from collections.abc import Iterator, Sequence

import jax
import pandas as pd

from ltd_jax.data.grid_cells import GridCell, GridSpec, iterate_cells
from ltd_jax.errors import UserError
from ltd_jax.evaluation.evaluator import Evaluator, describe_nonfinite_logits
from ltd_jax.evaluation.trained_model import TrainedModel

_logger = logging.getLogger(__name__)


def evaluate_grid(
    trained_model: TrainedModel,
    gaps: Sequence[int] | None,
    lengths: Sequence[int] | None,
    paddings: Sequence[int] | None,
    count: int,
) -> Iterator[pd.DataFrame]:
    """Score `count` examples in each cell of the grid. `GridSpec` has the defaults of the axes.

    Yields:
        Each cell's row of grid.csv.gz. With non-finite logits, `total` is 0 and `nonfinite_position` is set.

    Raises:
        UserError: the task is unavailable, or an argument is out of range.
    """
    task, settings = trained_model.task, trained_model.settings.data
    if task is None:
        raise UserError(
            f"This run's task is your own. Specify its source: --task=FILE.py:{trained_model.task_name}"
        )
    evaluator = None
    for cell in iterate_cells(task, settings, GridSpec(gaps, lengths, paddings, count)):
        evaluator = evaluator or Evaluator(
            trained_model.flat_model, jax.local_devices()[0], max_batch_size=len(cell.examples)
        )
        results = _score_cell(evaluator, trained_model, cell)
        yield pd.DataFrame([{"length": cell.length, "padding": cell.padding, "gap": cell.gap} | results])


def _score_cell(evaluator: Evaluator, trained_model: TrainedModel, cell: GridCell) -> dict[str, int]:
    """Score a cell and its control."""
    cell_name = f"length {cell.length}, padding {cell.padding}, gap {cell.gap}"
    flat_params, correct_counts = trained_model.flat_params, []
    for scored_examples in filter(None, [cell.examples, cell.controls]):
        scores = evaluator.score_examples(flat_params, scored_examples)
        if scores.is_nonfinite.any():
            position = evaluator.find_first_nonfinite_position(flat_params, scored_examples, scores)
            _logger.warning(
                "%s: %s. The cell has no accuracy.", cell_name, describe_nonfinite_logits(position)
            )
            return {"correct": 0, "total": 0, "control_correct": 0, "nonfinite_position": position}
        correct_counts.append(int(scores.is_correct.sum()))
    _logger.info("%s: %d of %d correct", cell_name, correct_counts[0], len(cell.examples))
    return {
        "correct": correct_counts[0],
        "total": len(cell.examples),
        "control_correct": correct_counts[-1],
        "nonfinite_position": -1,
    }
