"""The one rule that ranks validations. Every choice of a checkpoint, a trial or a setting uses it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def get_validation_rank(metrics: Mapping[str, Any] | None) -> tuple[float, float]:
    """A sort key for one row of metrics: higher accuracy ranks higher, then lower loss.

    An absent row, or one whose accuracy or loss is absent or not finite, ranks below all others.
    """
    accuracy, loss = ((metrics or {}).get(key) for key in ("validation_accuracy", "validation_loss"))
    if accuracy is None or loss is None or not math.isfinite(accuracy + loss):
        return -math.inf, -math.inf
    return accuracy, -loss


def get_best_metrics[Row: Mapping[str, Any]](rows: Iterable[Row]) -> Row | None:
    """The first of the highest-ranking `rows`, or None if none is finite."""
    best = max(rows, key=get_validation_rank, default=None)
    return best if math.isfinite(get_validation_rank(best)[0]) else None
