"""Measuring a subject's accuracy under a condition, with as many examples as the verdict needs."""

from dataclasses import dataclass

import numpy as np
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from ltd_jax.diagnosis.conditions import ExampleSampler
from ltd_jax.diagnosis.subject import Mask, ProbeUnavailableError, Responses, Subject
from ltd_jax.errors import UserError
from ltd_jax.tasks.examples import Examples
from ltd_jax.workdir.diagnosis import Condition, Metric, Probe

# A probe fails if its accuracy is more than this many points below the accuracy in distribution.
MAX_ACCURACY_DROP = 10.0
_SAMPLE_SIZES = (64, 256, 768)
# Far stricter than the intervals' 5%: an attribution compares several probes, and the search selected the
# first of them for its low accuracy.
_COMPARISON_ALPHA = 0.001


@dataclass
class _Sample:
    examples: Examples
    responses: Responses

    def get_mask(self, metric: Metric) -> Mask:
        responses = self.responses
        masks = {
            "exact": responses.is_exact,
            "letters": responses.has_correct_letters,
            "size": responses.has_correct_size,
        }
        return masks[metric]


class Prober:
    """Caches every sample. `baseline` is the subject's accuracy in distribution, in percent."""

    def __init__(self, subject: Subject, sampler: ExampleSampler, baseline: float) -> None:
        self.subject, self.sampler, self.baseline = subject, sampler, baseline
        self.threshold = baseline - MAX_ACCURACY_DROP
        self.probes: dict[tuple[Condition, int, Metric], Probe] = {}
        self._samples: dict[tuple[Condition, int, int], _Sample] = {}

    def measure_accuracy(
        self, condition: Condition, value: int, metric: Metric = "exact", control_value: int = 0
    ) -> Probe:
        """Grow the sample until its interval excludes the threshold, or it has the largest size.

        Raises:
            ProbeUnavailableError: the task cannot generate these examples, or the subject cannot score them.
        """
        for size in _SAMPLE_SIZES:
            probe = self._measure_sample(condition, value, metric, control_value, size)
            if self.is_conclusive(probe):
                break
        return probe

    def measure_control(
        self, probe: Probe, condition: Condition, value: int, control_value: int = 0
    ) -> Probe:
        """Like `measure_accuracy`, and grow a sample that is too small to show that it restores `probe`."""
        control = self.measure_accuracy(condition, value, probe.metric, control_value)
        for size in _SAMPLE_SIZES:
            if self.regains_half(probe, control) and not self.is_restored(probe, control):
                control = self._measure_sample(condition, value, probe.metric, control_value, size)
        return control

    def grow_probe(self, probe: Probe, size: int) -> Probe:
        """`probe`, which is not a control, on at least `size` examples."""
        return self._measure_sample(probe.condition, probe.value, probe.metric, 0, size)

    def is_holding(self, probe: Probe) -> bool:
        return probe.accuracy >= self.threshold

    def is_conclusive(self, probe: Probe) -> bool:
        """Whether the 95% Wilson interval of `probe` excludes the threshold."""
        low, high = proportion_confint(probe.correct_count, probe.total_count, method="wilson")
        return not 100 * low < self.threshold <= 100 * high

    def regains_half(self, probe: Probe, control: Probe) -> bool:
        """Whether `probe` fails, and `control` regains at least half of its loss from the baseline."""
        return not self.is_holding(probe) and control.accuracy >= (probe.accuracy + self.baseline) / 2

    def is_restored(self, probe: Probe, control: Probe) -> bool:
        """Whether `control` regains half of the loss of `probe`, and is significantly more accurate."""
        if not self.regains_half(probe, control):
            return False
        counts = control.correct_count, control.total_count, probe.correct_count, probe.total_count
        return bool(confint_proportions_2indep(*counts, method="newcomb", alpha=_COMPARISON_ALPHA)[0] > 0)

    def get_responses(self, probe: Probe) -> tuple[Examples, Responses]:
        """The examples behind a `probe` that is not a control."""
        sample = self._samples[probe.condition, probe.value, 0]
        return sample.examples, sample.responses

    def _measure_sample(
        self, condition: Condition, value: int, metric: Metric, control_value: int, size: int
    ) -> Probe:
        mask = self._grow_sample(condition, value, control_value, size).get_mask(metric)
        probe = self.probes[condition, value, metric] = Probe(
            condition=condition,
            value=value,
            metric=metric,
            correct_count=int(mask.sum()),
            total_count=len(mask),
        )
        return probe

    def _grow_sample(self, condition: Condition, value: int, control_value: int, size: int) -> _Sample:
        sample = self._samples.get((condition, value, control_value))
        start_index = len(sample.examples) if sample else 0
        if sample and start_index >= size:
            return sample
        try:
            examples = self.sampler.sample_examples(
                condition, value, size - start_index, start_index, control_value
            )
        except UserError as error:  # A user's task need not support lengths past its test set.
            raise ProbeUnavailableError(str(error).rstrip(".")) from None
        responses = self.subject.respond(examples)
        if sample:
            examples = Examples.concatenate([sample.examples, examples])
            responses = Responses._make(np.concatenate([sample.responses, responses], axis=1))
        sample = self._samples[condition, value, control_value] = _Sample(examples, responses)
        return sample
