"""Three-valued verdicts on whether a confidence interval satisfies a condition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ltd_jax.report.statistics.intervals import Interval

SUPPORTED, CONTRADICTED, UNDECIDED = VERDICTS = ("supported", "contradicted", "not enough data")
MIN_SEED_COUNT = 3


@dataclass(frozen=True)
class Condition:
    """A range of values, which excludes its endpoints unless `is_closed`."""

    low: float = -math.inf
    high: float = math.inf
    is_closed: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high if self.is_closed else self.low < value < self.high

    def get_verdict(self, interval: Interval | None) -> str:
        """Return `SUPPORTED` if all of `interval` is in the range, and `CONTRADICTED` if none of it is.

        Returns `UNDECIDED` otherwise, and if `interval` is None or has fewer than `MIN_SEED_COUNT` seeds.
        """
        if interval is None or interval.seed_count < MIN_SEED_COUNT:
            return UNDECIDED
        if interval.low in self and interval.high in self:
            return SUPPORTED
        nearest_value = min(max(self.low, interval.low), interval.high)
        has_overlap = nearest_value in self or (interval.low < self.high and interval.high > self.low)
        return UNDECIDED if has_overlap else CONTRADICTED


def reduce_any(verdicts: Sequence[str]) -> str:
    """Return the three-valued OR of one or more `verdicts`."""
    return next(verdict for verdict in (SUPPORTED, UNDECIDED, CONTRADICTED) if verdict in verdicts)


def reduce_all(verdicts: Sequence[str]) -> str:
    """Return the three-valued AND of one or more `verdicts`."""
    return next(verdict for verdict in (CONTRADICTED, UNDECIDED, SUPPORTED) if verdict in verdicts)
