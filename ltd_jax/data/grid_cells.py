"""The examples of a grid of target lengths, paddings and gaps, for `evaluate` and for an export."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ltd_jax import limits
from ltd_jax.config.schema import DataSettings
from ltd_jax.errors import UserError
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.tasks.examples import Examples, sample_examples
from ltd_jax.tasks.registry import Task

_logger = logging.getLogger(__name__)

AXES = ["length", "padding", "gap"]
_DEFAULT_LONG_GAPS = (64, 256, 1024)
_MAX_CELL_TOKENS = 20_000_000


class GridSpec(NamedTuple):
    gaps: Sequence[int] | None = None  # Defaults to 0, the largest training gap, 64, 256 and 1,024.
    lengths: Sequence[int] | None = None  # Defaults to the median training length.
    paddings: Sequence[int] | None = None  # Defaults to the midpoint of the training range.
    example_count: int = 100  # For each cell.


class GridCell(NamedTuple):
    length: int
    padding: int
    gap: int
    examples: Examples
    controls: Examples | None  # One for each example. Within the training gaps, a cell is its own control.


def iterate_cells(task: Task, settings: DataSettings, spec: GridSpec) -> Iterator[GridCell]:
    """All cells of one length have the same targets. The nearest valid length replaces an invalid one.

    Raises:
        UserError: a value of `spec` is out of range.
    """
    gaps, lengths, paddings, count = spec
    if gaps is None:
        gaps = [0, settings.max_gap, *_DEFAULT_LONG_GAPS]
    if lengths is None:
        training_lengths = task.list_lengths(settings.min_length, settings.max_length)
        lengths = [training_lengths[len(training_lengths) // 2]]
    if paddings is None:
        paddings = [(settings.min_padding + settings.max_padding) // 2]
    gaps = _validate_axis("--gaps", gaps, 0, limits.MAX_GAP)
    lengths = _round_to_valid_lengths(task, _validate_axis("--lengths", lengths, 1, limits.MAX_LENGTH))
    paddings = _validate_axis("--paddings", paddings, 0, limits.MAX_GAP)
    limits.check_limit("The number of cells", len(gaps) * len(lengths) * len(paddings), limits.MAX_GRID_CELLS)
    count = limits.check_integer("--count", count, 1)
    max_letter_count = max(gaps) + max(paddings) + 2 * max(lengths)
    limits.check_limit("--count times the longest string", count * max_letter_count, _MAX_CELL_TOKENS)

    letters = vocabulary.get_alphabet(settings.alphabet_size)
    for length, padding, gap in itertools.product(lengths, paddings, gaps):
        rng = np.random.RandomState([settings.seed, splits.GRID_STREAM, length])
        examples = sample_examples(task, rng, letters, length, np.full(count, padding), np.full(count, gap))
        controls = examples.cap_gap(settings.max_gap) if gap > settings.max_gap else None
        yield GridCell(length, padding, gap, examples, controls)


def _validate_axis(flag: str, values: Sequence[int], minimum: int, maximum: int) -> list[int]:
    """Return the distinct `values` as sorted integers."""
    if not len(values):
        raise UserError(f"{flag} is empty. Specify at least one integer from {minimum} to {maximum:,}.")
    return sorted({limits.check_integer(f"A value of {flag}", value, minimum, maximum) for value in values})


def _round_to_valid_lengths(task: Task, lengths: list[int]) -> list[int]:
    """Replace each length by the nearest one that `task` allows, and remove duplicates."""
    valid_lengths, rounded_lengths = task.list_lengths(1, limits.MAX_LENGTH), set()
    for length in lengths:
        _, nearest = min((abs(valid_length - length), valid_length) for valid_length in valid_lengths)
        if nearest != length:
            _logger.warning("The task %s has no target of length %d. Using %d.", task.name, length, nearest)
        rounded_lengths.add(nearest)
    return sorted(rounded_lengths)
