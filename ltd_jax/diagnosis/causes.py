"""A whole diagnosis: every cause in order, for any subject."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pandas as pd

from ltd_jax.config.schema import DataSettings
from ltd_jax.diagnosis.attribution import Attributor
from ltd_jax.diagnosis.conditions import ExampleSampler
from ltd_jax.diagnosis.prober import Prober
from ltd_jax.diagnosis.shortcuts import ShortcutTolerantSubject, check_shortcut
from ltd_jax.diagnosis.subject import ProbeUnavailableError, Subject
from ltd_jax.errors import UserError
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.registry import Task
from ltd_jax.workdir.diagnosis import CAUSES, SOLVED_ACCURACY, Caps, Cause, DependencyMap, Diagnosis, Finding

_IN_DISTRIBUTION_SAMPLE_SIZE = 256


def diagnose_subject(
    subject: Subject, task: Task, settings: DataSettings, outcomes: pd.DataFrame, caps: Caps
) -> Diagnosis:
    """Find why `subject` fails on `task`.

    Args:
        settings: their training ranges define what is in distribution.
        outcomes: the subject's test results. Its `in` rows decide `not_learned`, so that the diagnosis
            agrees with the report. Every other cause is tested on fresh examples.
        caps: the largest values to try.
    """
    sampler = ExampleSampler(task, settings, _list_lengths(task, settings, caps))
    rows = outcomes[outcomes["region"] == "in"]
    accuracy = _get_in_distribution_accuracy(outcomes)
    chance = 100 * float(np.mean(float(settings.alphabet_size) ** (1 - rows["completion_length"])))
    is_finite = "nonfinite" not in rows or not rows["nonfinite"].any()
    evidence = (
        f"Accuracy in distribution is {accuracy:.1f}% on {len(rows):,} strings; chance is {chance:.1f}%."
    )
    learning = Finding(
        cause="not_learned",
        is_detected=accuracy < SOLVED_ACCURACY if is_finite else None,
        evidence=evidence
        if is_finite
        else "Not tested: the model returned non-finite logits in distribution.",
    )
    shortcut = check_shortcut(subject, sampler)
    prober = Prober(subject, sampler, accuracy)
    if learning.is_detected is False:
        if shortcut.rule:
            prober = Prober(ShortcutTolerantSubject(subject, shortcut.rule), sampler, accuracy)
        attributor = Attributor(prober, caps)
        findings = attributor.check_causes()
        failed_examples = {
            cause: examples[~responses.is_exact]
            for cause, probe in attributor.failing_probes.items()
            for examples, responses in [prober.get_responses(probe)]
        }
    else:
        evidence = "Not tested: the model does not solve the in-distribution strings."
        findings = [Finding(cause=cause, is_detected=None, evidence=evidence) for cause in CAUSES[2:]]
        failed_examples = {}
    return Diagnosis(
        caps=caps,
        accuracy=accuracy,
        chance=chance,
        threshold=prober.threshold,
        findings=[learning, shortcut, *findings],
        probes=[prober.probes[key] for key in sorted(prober.probes)],
        dependency_maps=_compute_dependency_maps(
            subject, sampler, failed_examples, bool(learning.is_detected)
        ),
    )


def update_diagnosis(
    stored: Diagnosis | None,
    subject: Subject,
    task: Task,
    settings: DataSettings,
    outcomes: pd.DataFrame,
    caps: Caps,
) -> Diagnosis:
    """`stored` if it has these `caps` and agrees with `outcomes`, and otherwise a new diagnosis."""
    if stored and stored.caps == caps and stored.accuracy == _get_in_distribution_accuracy(outcomes):
        return stored
    return diagnose_subject(subject, task, settings, outcomes, caps)


def _get_in_distribution_accuracy(outcomes: pd.DataFrame) -> float:
    correct = outcomes.loc[outcomes["region"] == "in", "correct"]
    return 100 * int(correct.sum()) / len(correct)


def _list_lengths(task: Task, settings: DataSettings, caps: Caps) -> list[int]:
    try:
        return task.list_lengths(settings.min_length, caps.length)
    except UserError:  # A user's predicate need not support lengths past its test set.
        return task.list_lengths(settings.min_length, settings.test_length)


def _compute_dependency_maps(
    subject: Subject, sampler: ExampleSampler, failed_examples: Mapping[Cause, Examples], is_unlearned: bool
) -> list[DependencyMap]:
    """A map for one solved example, and for one failed example of each cause. It needs logits."""
    if not subject.is_teacher_forced:
        return []
    from ltd_jax.diagnosis.dependency_map import compute_dependency_map
    from ltd_jax.diagnosis.trained_subject import TrainedSubject

    assert isinstance(subject, TrainedSubject)
    maps, letters = [], vocabulary.get_alphabet(sampler.settings.alphabet_size)
    with contextlib.suppress(ProbeUnavailableError, UserError):  # The findings stand without a map.
        examples = sampler.sample_examples("trained", 0, _IN_DISTRIBUTION_SAMPLE_SIZE)
        is_exact = subject.respond(examples).is_exact
        candidates: dict[Cause | None, Examples] = {None: examples[is_exact]}
        candidates.update([("not_learned", examples[~is_exact])] if is_unlearned else failed_examples.items())
        for cause, cause_examples in candidates.items():
            if len(cause_examples):
                # A long target shows the most, and among those a short prompt is the easiest to read.
                row = np.lexsort((cause_examples.prompt_seq_len, -cause_examples.length))[0]
                maps.append(
                    compute_dependency_map(
                        subject, sampler.task, letters, cause_examples[row : row + 1], cause
                    )
                )
    return maps
