"""A model's difference from a baseline, and the number of seeds that would settle it."""

from dataclasses import dataclass, replace

import numpy as np
from statsmodels.stats.power import ttest_power

from ltd_jax.report.statistics.intervals import ALPHA, Interval, estimate_difference
from ltd_jax.report.statistics.seed_groups import AccuracySample, SeedGroup
from ltd_jax.report.statistics.verdicts import MIN_SEED_COUNT

BETTER, WORSE, TIED, OPEN = DIFFERENCE_VERDICTS = ("better", "worse", "tied", "open")
TIE_MARGIN = 1.0  # In points.
POWER = 0.8
MAX_SEED_COUNT = 100


@dataclass(frozen=True)
class Difference:
    """A model's accuracy minus the baseline's."""

    interval: Interval
    verdict: str
    # For an `OPEN` verdict, the seeds per model to run: `MAX_SEED_COUNT + 1` stands for any larger count.
    # None if seeds do not vary, so that only more test examples can narrow the interval.
    required_seed_count: int | None = None
    is_minimum: bool = False  # The variance is unknown, so `required_seed_count` is only `MIN_SEED_COUNT`.


def compare_groups(group: SeedGroup, baseline: SeedGroup, measure: str) -> Difference:
    """Compare `group` with `baseline` in `measure`, which both must have an accuracy for."""
    pair = group, baseline
    # One run of an external model is the model itself, and not a sample from its training seeds.
    seed_counts = [member.seed_count for member in pair if member.is_trained or member.seed_count > 1]
    first, second = (member.get_sample(measure) for member in pair)
    if len(seed_counts) == 1:
        first, second = (
            replace(sample, accuracy=np.resize(sample.accuracy, seed_counts[0])) for sample in (first, second)
        )
    interval = estimate_difference(first, second)
    if not seed_counts or min(seed_counts) >= MIN_SEED_COUNT:
        if interval.low >= -TIE_MARGIN and interval.high <= TIE_MARGIN:
            return Difference(interval, TIED)
        if interval.low > 0 or interval.high < 0:
            return Difference(interval, BETTER if interval.low > 0 else WORSE)
        if interval.is_binomial:
            return Difference(interval, OPEN)
    elif interval.is_binomial:
        return Difference(interval, OPEN, MIN_SEED_COUNT, is_minimum=True)
    return Difference(interval, OPEN, estimate_required_seed_count(first, second))


def estimate_required_seed_count(first: AccuracySample, second: AccuracySample) -> int:
    """Return the seeds per model at which Welch's interval excludes 0 with probability `POWER`.

    It takes the samples' means and variances as true, and exceeds the smaller sample's seed count.
    """
    variances = np.array([sample.accuracy.var(ddof=1) for sample in (first, second)])
    effect_size = abs(first.accuracy.mean() - second.accuracy.mean()) / np.sqrt(variances.sum())
    min_seed_count = max(min(len(first.accuracy), len(second.accuracy)) + 1, MIN_SEED_COUNT)
    seed_counts = np.arange(min_seed_count, MAX_SEED_COUNT + 1)
    degrees_of_freedom = (seed_counts - 1) * variances.sum() ** 2 / (variances**2).sum()
    power = ttest_power(effect_size, seed_counts, ALPHA / 2, degrees_of_freedom, alternative="larger")
    # The noncentral t distribution gives NaN only far in its tail, where the power is 1.
    return int(min(seed_counts[~(power < POWER)], default=MAX_SEED_COUNT + 1))
