"""Attributing each factor's limit to a cause, by comparing the failing probe with a matched control."""

import bisect
import math
from collections.abc import Callable, Sequence

from ltd_jax.diagnosis.limit_search import SearchResult, search_limit
from ltd_jax.diagnosis.prober import Prober
from ltd_jax.diagnosis.subject import ProbeUnavailableError
from ltd_jax.workdir.diagnosis import Caps, Cause, Condition, Finding, Metric, Probe

# A gap that fails within this factor of the padding's prompt size fails "at about the same size".
_SIZE_TOLERANCE = 1.25

_PHRASES: dict[Condition, str] = {
    "padding": "with padding up to {:,} prompt letters",
    "gap": "at gap {:,}",
    "gap_control": "with the same letters in the padding",
    "length": "at length {:,}",
    "length_control": "for an in-distribution length at the same position and distance",
    "length_padding_control": "for an in-distribution length at the same position",
}


class Attributor:
    """Tests the causes that concern generalization, for a subject that solves its training distribution."""

    def __init__(self, prober: Prober, caps: Caps) -> None:
        self._prober, self._sampler, self._settings = prober, prober.sampler, prober.sampler.settings
        self._gaps = range(self._settings.min_gap, caps.gap + 1)
        max_prompt_letters = self._sampler.max_prompt_letters - self._settings.max_padding + caps.padding
        self._prompt_sizes = range(self._sampler.min_prompt_letters, max_prompt_letters + 1)
        self.failing_probes: dict[Cause, Probe] = {}  # The evidence of each detected cause.
        self._held_prompt_size = 0  # A prompt size that holds, although padding up to it fails.

    def check_causes(self) -> list[Finding]:
        """The findings for position, distance, length and stopping. Short examples are probed first."""
        length_findings = self._check_length_and_stopping()
        gap = search_limit(self._prober, "gap", self._gaps, self._settings.max_gap)
        distance = self._check_cause("distance", gap, lambda failing: self._attribute_gap(gap, failing))
        padding = search_limit(self._prober, "padding", self._prompt_sizes, self._sampler.max_prompt_letters)
        position = self._check_cause(
            "position", padding, lambda failing: self._attribute_padding(padding, gap, failing)
        )
        if self._held_prompt_size and padding.limit:
            # The padding's limit is then not one of the prompt's size, which holds as far as it was tried.
            gap_size = (
                gap.limit.value - self._settings.min_gap + self._sampler.min_prompt_letters
                if gap.limit
                else 0
            )
            letter_count = max(gap_size, self._held_prompt_size)
            bounds = {"value": letter_count, "low": None, "high": None, "is_lower_bound": True}
            position = position.model_copy(update={"limit": padding.limit.model_copy(update=bounds)})
        return [position, distance, *length_findings]

    def _check_cause(
        self, cause: Cause, search: SearchResult, attribute: Callable[[Probe], tuple[bool | None, str]]
    ) -> Finding:
        """`attribute` takes the first failing probe, and returns the verdict and its evidence."""
        is_detected: bool | None = None
        holding = f"Accuracy is {_describe_probe(search.last_holding)}" if search.last_holding else ""
        if search.first_failing and search.limit:
            try:
                is_detected, evidence = attribute(search.first_failing)
            except ProbeUnavailableError as error:
                evidence = f"Accuracy is {_describe_probe(search.first_failing)}. No control ran: {error}."
        elif search.first_failing:
            evidence = (
                f"Not tested: accuracy is only {_describe_probe(search.first_failing)}, the smallest value."
            )
        elif search.unavailable_reason:
            evidence = f"{holding}. Not tested further" if holding else "Not tested"
            evidence += f": {search.unavailable_reason}."
        else:
            is_detected, evidence = False, f"{holding}, the largest tried."
        return Finding(cause=cause, is_detected=is_detected, evidence=evidence, limit=search.limit)

    def _attribute_padding(
        self, padding: SearchResult, gap: SearchResult, failing: Probe
    ) -> tuple[bool | None, str]:
        assert padding.limit
        is_in_range = failing.value <= self._sampler.max_prompt_letters
        size = failing.value if is_in_range else math.ceil(_SIZE_TOLERANCE * failing.value)
        control = self._prober.measure_control(failing, "padding_control", size)
        source = "within the in-distribution ranges" if is_in_range else "through a long gap"
        evidence = (
            f"Accuracy is {_describe_probe(failing)}, and {control.accuracy:.0f}% at {size:,} {source}."
        )
        if not self._prober.is_holding(control):
            if padding.limit.high is None or not self._prober.is_conclusive(control):
                threshold = self._prober.threshold
                return None, f"{evidence} That is within sampling error of the threshold, {threshold:.0f}%."
            self.failing_probes["position"] = failing
            return True, evidence
        if not self._prober.is_restored(failing, control):
            return None, f"{evidence} That is too close to separate the position from the padding itself."
        self._held_prompt_size = size
        evidence += " So long padding is itself out of distribution"
        if gap.first_failing or gap.unavailable_reason:
            return None, f"{evidence}, and cannot test larger prompts."
        return False, f"{evidence}, and the position is not the cause."

    def _attribute_gap(self, gap: SearchResult, failing: Probe) -> tuple[bool | None, str]:
        assert gap.limit
        control_gap = min(gap.limit.value, self._settings.max_gap)
        is_restored, probe, control = self._compare_with_control(
            "gap", "gap_control", control_gap, _list_comparison_values(self._gaps, failing.value)
        )
        if not is_restored:
            return (
                None,
                f"{_describe_comparison(probe, control)} That does not separate distance from position.",
            )
        self.failing_probes["distance"] = probe
        return True, _describe_comparison(probe, control)

    def _check_length_and_stopping(self) -> list[Finding]:
        prober = self._prober
        exact = self._search_length("exact")
        length = self._check_cause("length", exact, lambda failing: self._attribute_length(exact, failing))
        if not length.is_detected:
            update = {"cause": "stopping"}
            if exact.first_failing:
                update["evidence"] = (
                    f"Not tested further: accuracy is {_describe_probe(exact.first_failing)}, "
                    "and no control attributes that to the target."
                )
            return [length, length.model_copy(update=update)]
        failing = self.failing_probes["length"]
        try:
            letters = prober.measure_accuracy(failing.condition, failing.value, "letters")
            effect = (
                f"Disregarding where the answer ends, accuracy at length {failing.value:,} goes from "
                f"{failing.accuracy:.0f}% to {letters.accuracy:.0f}%."
            )
            # Both scores are of the same answers, so a test for independent samples does not apply.
            if not prober.regains_half(failing, letters):
                return [length, self._rule_out_stopping(effect)]
        except ProbeUnavailableError as error:
            return [length, Finding(cause="stopping", is_detected=None, evidence=f"Not tested: {error}.")]
        self.failing_probes["stopping"] = self.failing_probes.pop("length")
        stopping = Finding(cause="stopping", is_detected=True, evidence=effect, limit=exact.limit)
        return [self._check_letters(), stopping]

    def _rule_out_stopping(self, evidence: str) -> Finding:
        """In free-running text, wrong letters hide whether the answer would have ended at the right step."""
        prober = self._prober
        if not prober.subject.is_teacher_forced:
            size = prober.measure_accuracy("length", self._sampler.lengths[-1], "size")
            evidence += f" At length {size.value:,}, {size.accuracy:.0f}% of its answers have the right size."
            if not prober.is_holding(size):
                evidence += " Its wrong letters hide whether that is a later stopping limit."
                return Finding(cause="stopping", is_detected=None, evidence=evidence)
        return Finding(cause="stopping", is_detected=False, evidence=evidence)

    def _check_letters(self) -> Finding:
        """The length finding of a model that stops at the wrong step, judged on its letters alone."""
        search = self._search_length("letters")
        finding = self._check_cause("length", search, lambda failing: self._attribute_length(search, failing))
        evidence = f"Disregarding where the answer ends: {finding.evidence[0].lower()}{finding.evidence[1:]}"
        update: dict[str, object] = {"evidence": evidence}
        if finding.is_detected is False and search.last_holding:
            responses = self._prober.get_responses(search.last_holding)[1]
            if (truncated_fraction := responses.is_truncated.mean()) > 0.5:
                evidence = (
                    f"Not tested: at length {search.last_holding.value:,}, {truncated_fraction:.0%} of its "
                    "answers end early, which hides their later letters."
                )
                update = {"is_detected": None, "evidence": evidence, "limit": None}
        return finding.model_copy(update=update)

    def _search_length(self, metric: Metric) -> SearchResult:
        return search_limit(
            self._prober, "length", self._sampler.lengths, self._sampler.trained_lengths[-1], metric
        )

    def _attribute_length(self, search: SearchResult, failing: Probe) -> tuple[bool | None, str]:
        assert search.limit and search.last_holding
        control_length = min(search.limit.value, search.limit.trained_max)
        values, metric = _list_comparison_values(self._sampler.lengths, failing.value), failing.metric
        is_restored, probe, control = self._compare_with_control(
            "length", "length_control", control_length, values, metric
        )
        if not is_restored and search.limit.value > control_length:
            # If this control already fails where the target still holds, then the distance limit counts gap
            # letters and not target letters. It cannot explain the failure, and only position could.
            early_control = self._prober.measure_accuracy(
                "length_control", search.limit.value, metric, control_length
            )
            if self._prober.is_restored(early_control, search.last_holding):
                is_restored, probe, control = self._compare_with_control(
                    "length", "length_padding_control", control_length, values, metric
                )
        if not is_restored:
            evidence = "That does not separate length from position and distance."
            return None, f"{_describe_comparison(probe, control)} {evidence}"
        self.failing_probes["length"] = probe
        return True, _describe_comparison(probe, control)

    def _compare_with_control(
        self,
        condition: Condition,
        control_condition: Condition,
        control_value: int,
        values: Sequence[int],
        metric: Metric = "exact",
    ) -> tuple[bool, Probe, Probe]:
        """Whether the control restores accuracy at any of `values`, and the last pair of probes."""
        for value in values:
            probe = self._prober.measure_accuracy(condition, value, metric)
            control = self._prober.measure_control(probe, control_condition, value, control_value)
            if self._prober.is_restored(probe, control):
                # The search may have selected a small sample that was low by chance.
                probe = self._prober.grow_probe(probe, control.total_count)
            if self._prober.is_restored(probe, control):
                return True, probe, control
        return False, probe, control


def _list_comparison_values(values: Sequence[int], first_failing: int) -> list[int]:
    """Accuracy can fall gradually, so that a difference from the control only shows further out."""
    targets = first_failing, _SIZE_TOLERANCE * first_failing + 1, 2 * first_failing + 1
    return sorted({values[min(bisect.bisect_left(values, target), len(values) - 1)] for target in targets})


def _describe_probe(probe: Probe) -> str:
    return f"{probe.accuracy:.0f}% {_PHRASES[probe.condition].format(probe.value)}"


def _describe_comparison(probe: Probe, control: Probe) -> str:
    return f"Accuracy is {_describe_probe(probe)}, and {_describe_probe(control)}."
