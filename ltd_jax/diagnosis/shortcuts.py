"""Whether a model follows a trivial rule in place of its task."""

import functools
from dataclasses import dataclass

import numpy as np

from ltd_jax.config.schema import DataSettings
from ltd_jax.diagnosis.conditions import ExampleSampler
from ltd_jax.diagnosis.subject import ProbeUnavailableError, Responses, Subject
from ltd_jax.evaluation.outcomes import BASELINE_RULES
from ltd_jax.tasks.examples import Examples, parse_prompt
from ltd_jax.tasks.registry import Task
from ltd_jax.workdir.diagnosis import Finding

# A rule can be wrong on very few examples: "letters seen once" on `odd` with short targets, for one.
_POOL_SIZES = (512, 20_000)
_SAMPLE_SIZE = 64
_MIN_SAMPLE_SIZE = 12
_MIN_AGREEMENT = 0.5  # A model that guesses agrees with a rule almost never.
# A model that follows a rule unreliably agrees less often, but still far more often than it is right.
_MIN_UNRELIABLE_AGREEMENT = 0.25
_MIN_RULE_TO_TASK_RATIO = 3


def check_shortcut(subject: Subject, sampler: ExampleSampler) -> Finding:
    """Compare the subject's answers with each rule's, on training-range examples where that rule is wrong."""
    counterexamples = _sample_counterexamples(sampler.task, sampler.settings)
    if not counterexamples:
        evidence = "Not tested: no trivial rule is wrong on enough examples."
        return Finding(cause="shortcut", is_detected=None, evidence=evidence)
    try:
        masks = {
            rule: subject.respond(_replace_completions(examples, rule)).is_exact
            for rule, examples in counterexamples.items()
        }
        # Rules coincide on some examples, so several can pass. The closest one is reported.
        rule = max(masks, key=lambda rule: masks[rule].mean())
        agrees = masks[rule]
        measurement = f"{agrees.sum()} of {len(agrees)} strings where that rule is wrong"
        is_detected = bool(agrees.mean() >= _MIN_AGREEMENT)
        if not is_detected and agrees.mean() >= _MIN_UNRELIABLE_AGREEMENT:
            correct_count = subject.respond(counterexamples[rule]).is_exact.sum()
            is_detected = bool(agrees.sum() >= _MIN_RULE_TO_TASK_RATIO * correct_count)
            measurement += f", and is right on {correct_count} of them"
    except ProbeUnavailableError as error:
        return Finding(cause="shortcut", is_detected=None, evidence=f"Not tested: {error}.")
    if is_detected:
        evidence = f'It follows the rule "{rule}" on {measurement}.'
        return Finding(cause="shortcut", is_detected=True, evidence=evidence, rule=rule)
    evidence = f"It follows the closest of {len(masks)} trivial rules on {measurement}."
    return Finding(cause="shortcut", is_detected=False, evidence=evidence)


@dataclass
class ShortcutTolerantSubject:
    """Counts the answer of `rule` as correct too.

    A rule is wrong more often on long targets, so a known shortcut would otherwise appear as a length limit.
    """

    subject: Subject
    rule: str

    def __post_init__(self) -> None:
        self.is_teacher_forced = self.subject.is_teacher_forced

    def respond(self, examples: Examples) -> Responses:
        rule_examples = _replace_completions(examples, self.rule)
        responses = Responses._make(
            np.logical_or(self.subject.respond(examples), self.subject.respond(rule_examples))
        )
        return responses._replace(is_truncated=responses.is_truncated & ~responses.is_exact)


def _apply_rule(rule: str, prompt: str) -> str:
    return BASELINE_RULES[rule](parse_prompt(prompt)[1]) + "2"


def _replace_completions(examples: Examples, rule: str) -> Examples:
    prompts = [prompt for prompt, _ in examples.to_texts()]
    return Examples.from_texts(prompts, [_apply_rule(rule, prompt) for prompt in prompts])


@functools.lru_cache(maxsize=32)
def _sample_counterexamples(task: Task, settings: DataSettings) -> dict[str, Examples]:
    """For each rule, examples on which its answer is wrong and not empty.

    An empty answer would agree with any model that gives up.
    """
    sampler = ExampleSampler(task, settings, task.list_lengths(settings.min_length, settings.max_length))
    counterexamples: dict[str, Examples] = {}
    for pool_size in _POOL_SIZES:
        if not (rules := [rule for rule in BASELINE_RULES if rule not in counterexamples]):
            break
        texts = sampler.sample_examples("trained", pool_size, pool_size).to_texts()
        for rule in rules:
            pairs: list[tuple[str, str]] = []
            for prompt, completion in texts:
                if len(pairs) < _SAMPLE_SIZE and _apply_rule(rule, prompt) not in (completion, "2"):
                    pairs.append((prompt, completion))
            if len(pairs) >= (_MIN_SAMPLE_SIZE if pool_size == _POOL_SIZES[-1] else _SAMPLE_SIZE):
                counterexamples[rule] = Examples.from_texts(*zip(*pairs, strict=True))
    return counterexamples
