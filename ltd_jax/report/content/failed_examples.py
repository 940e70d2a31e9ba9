"""Selects failed test examples to display."""

import itertools
import os
from typing import Any

from ltd_jax.report.content.elements import FailedExample
from ltd_jax.report.formatting import escape_unprintable, truncate_middle
from ltd_jax.report.statistics.comparisons import group_by
from ltd_jax.report.statistics.marks import get_marks
from ltd_jax.report.statistics.seed_groups import SeedGroup

_MAX_EXAMPLES_PER_GROUP = 3
_MAX_TEXT_LENGTH = 300


def select_failed_examples(group: SeedGroup) -> list[FailedExample]:
    """Return up to three of the stored failures of `group`, taken round-robin from their regions."""
    failures = [(record.seed, failure) for record in group.records for failure in record.failures]
    by_region = group_by(failures, lambda seed_and_failure: str(seed_and_failure[1].get("region")))
    interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_region.values())))
    return [
        _parse_failure(f"{group.label}{get_marks([group])}, seed {seed}", failure)
        for seed, failure in itertools.islice(interleaved, _MAX_EXAMPLES_PER_GROUP)
    ]


def _parse_failure(run_label: str, failure: dict[str, Any]) -> FailedExample:
    region, prompt, completion, predicted = (
        str(failure.get(key, "")) for key in ("region", "prompt", "completion", "predicted")
    )
    error_index = len(os.path.commonprefix([completion, predicted]))
    prediction_parts = (
        predicted[:error_index],
        predicted[error_index : error_index + 1],
        predicted[error_index + 1 :],
    )
    texts = (region, prompt, completion, *prediction_parts)
    return FailedExample(
        run_label, *(truncate_middle(escape_unprintable(text), _MAX_TEXT_LENGTH) for text in texts)
    )
