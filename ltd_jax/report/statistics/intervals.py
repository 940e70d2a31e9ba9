"""Confidence intervals for accuracies, with the seed as the sampling unit.

Identical accuracies give a t interval of zero width, even from three runs with 10 test examples each. In
that case, and for a single seed, the interval is binomial, over one run's test examples.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float
from statsmodels.stats.proportion import confint_proportions_2indep
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW

from ltd_jax.report.formatting import format_signed
from ltd_jax.report.statistics.seed_groups import AccuracySample
from ltd_jax.report.wilson import compute_wilson_bounds

ALPHA = 0.05


@dataclass(frozen=True)
class Interval:
    """An estimate and its confidence bounds, in percentage points."""

    estimate: float
    low: float
    high: float
    seed_count: int
    is_binomial: bool = False  # True if the sampling unit is the test example.

    def __neg__(self) -> Self:
        return replace(self, estimate=-self.estimate, low=-self.high, high=-self.low)

    def format_bounds(self) -> str:
        """Return "LOW to HIGH"."""
        return f"{format_signed(self.low)} to {format_signed(self.high)}"


def estimate_mean(sample: AccuracySample) -> Interval:
    """Estimate the mean of `sample` with Student's t interval, or Wilson's if it has no variance."""
    is_binomial = not _has_variance(sample.accuracy)
    if is_binomial:
        low, high = compute_wilson_bounds(sample.accuracy.mean(), sample.example_count)
    else:
        low, high = DescrStatsW(sample.accuracy).tconfint_mean(ALPHA)
    bounds = max(float(low), 0.0), min(float(high), 100.0)
    return Interval(float(sample.accuracy.mean()), *bounds, len(sample.accuracy), is_binomial)


def estimate_paired_difference(first: AccuracySample, second: AccuracySample) -> Interval:
    """Estimate `first - second` for the same runs with a paired t interval, or else Newcombe's."""
    differences = first.accuracy - second.accuracy
    if _has_variance(differences):
        return _make_difference_interval(first, second, *DescrStatsW(differences).tconfint_mean(ALPHA))
    return _estimate_binomial_difference(first, second, ALPHA)


def estimate_difference(first: AccuracySample, second: AccuracySample, alpha: float = ALPHA) -> Interval:
    """Estimate `first - second` for independent runs with Welch's t interval, or else Newcombe's."""
    accuracies = first.accuracy, second.accuracy
    if min(map(len, accuracies)) > 1 and any(map(_has_variance, accuracies)):
        bounds = CompareMeans(*map(DescrStatsW, accuracies)).tconfint_diff(alpha, usevar="unequal")
        return _make_difference_interval(first, second, *bounds)
    return _estimate_binomial_difference(first, second, alpha)


def _estimate_binomial_difference(first: AccuracySample, second: AccuracySample, alpha: float) -> Interval:
    counts = *_get_binomial_counts(first), *_get_binomial_counts(second)
    low, high = confint_proportions_2indep(*counts, method="newcomb", alpha=alpha)
    return replace(_make_difference_interval(first, second, 100 * low, 100 * high), is_binomial=True)


def _make_difference_interval(
    first: AccuracySample, second: AccuracySample, low: float, high: float
) -> Interval:
    estimate = float(first.accuracy.mean() - second.accuracy.mean())
    seed_count = min(len(first.accuracy), len(second.accuracy))
    return Interval(estimate, max(float(low), -100.0), min(float(high), 100.0), seed_count)


def _get_binomial_counts(sample: AccuracySample) -> tuple[float, int]:
    """Return the mean number of correct examples per run, and the number of examples."""
    return float(sample.accuracy.mean()) / 100 * sample.example_count, sample.example_count


def _has_variance(values: Float[np.ndarray, " seeds"]) -> bool:
    return bool(np.ptp(values) > 1e-9)
