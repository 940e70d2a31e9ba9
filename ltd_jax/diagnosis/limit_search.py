"""Searching one factor for the largest value at which accuracy holds, by doubling and then bisection."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from ltd_jax.diagnosis.prober import Prober
from ltd_jax.diagnosis.subject import ProbeUnavailableError
from ltd_jax.workdir.diagnosis import Condition, Limit, Metric, Probe


@dataclass(frozen=True)
class SearchResult:
    limit: Limit | None  # None if no value holds.
    last_holding: Probe | None
    first_failing: Probe | None
    # Why the search ended below its cap without a failure. Empty if it did not.
    unavailable_reason: str = ""


def search_limit(
    prober: Prober, condition: Condition, values: Sequence[int], trained_max: int, metric: Metric = "exact"
) -> SearchResult:
    """Search the ascending `values` from `trained_max`, assuming that accuracy never recovers.

    A length holds only if the valid length before it holds too.
    """
    probes: dict[int, Probe] = {}
    reason = ""

    def is_holding(index: int) -> bool:
        nonlocal reason
        try:
            probe = prober.measure_accuracy(condition, values[index], metric)
            # A model can fail at every other length, as on `even`, which doubling alone would miss.
            if condition == "length" and index > 0 and prober.is_holding(probe):
                previous = prober.measure_accuracy(condition, values[index - 1], metric)
                probe = probe if prober.is_holding(previous) else previous
        except ProbeUnavailableError as error:
            reason = str(error)
            return False
        probes[index] = probe
        return prober.is_holding(probe)

    # The value at `low` holds, and the value at `high` does not. Either may be one past the end.
    low, high, index = -1, len(values), bisect.bisect_right(values, trained_max) - 1
    while high - low > 1:
        low, high = (index, high) if is_holding(index) else (low, index)
        if high == len(values):
            index = min(bisect.bisect_left(values, max(2 * values[low], 1)), len(values) - 1)
        else:
            index = (low + high) // 2

    failing_indices = sorted(index for index in probes if index > low)
    first_failing = probes[failing_indices[0]] if failing_indices else None
    if low < 0:
        return SearchResult(None, None, first_failing, "" if first_failing else reason)

    def list_conclusive_indices(holds: bool) -> list[int]:
        return [
            index
            for index, probe in probes.items()
            if prober.is_conclusive(probe) and prober.is_holding(probe) == holds
        ]

    # Failures within sampling error of the threshold leave the interval unbounded, so probe further out.
    step = 1
    while first_failing and not reason and high + step < len(values) and not list_conclusive_indices(False):
        is_holding(high + step)
        step *= 2
    limit = Limit(
        value=values[low],
        low=max((values[index] for index in list_conclusive_indices(True) if index <= low), default=None),
        high=min((values[index - 1] for index in list_conclusive_indices(False)), default=None),
        trained_max=trained_max,
        is_lower_bound=first_failing is None,
    )
    return SearchResult(limit, probes[low], first_failing, "" if first_failing else reason)
