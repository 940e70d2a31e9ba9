"""A function from prompts to completions, as the subject of a diagnosis."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ltd_jax.diagnosis.subject import ProbeUnavailableError, Responses
from ltd_jax.evaluation.completions import extract_answer
from ltd_jax.evaluation.text_models import GenerationError
from ltd_jax.runtime import signals
from ltd_jax.tasks.examples import Examples

Generate = Callable[[list[str]], Sequence[str]]

_MAX_PROMPTS_PER_CALL = 256


class TextSubject:
    """Sends each distinct prompt to `generate` once, and at most `budget` prompts in all."""

    is_teacher_forced = False

    def __init__(self, generate: Generate, budget: int | None = None) -> None:
        self._generate, self._budget = generate, budget
        self._answers: dict[str, str] = {}

    def get_answers(self, prompts: Sequence[str]) -> list[str]:
        """The answer in each completion, as `ltd-jax score` reads it, without the closing `2`."""
        new_prompts = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._answers]
        if self._budget is not None and len(self._answers) + len(new_prompts) > self._budget:
            raise ProbeUnavailableError(f"the budget of {self._budget:,} prompts is spent")
        for batch in itertools.batched(new_prompts, _MAX_PROMPTS_PER_CALL):
            signals.raise_if_stop_requested()
            try:
                outputs = self._generate(list(batch))
            except GenerationError as error:
                raise ProbeUnavailableError(str(error)[0].lower() + str(error)[1:].rstrip(".")) from None
            for prompt, output in zip(batch, outputs, strict=True):
                self._answers[prompt] = extract_answer(output, prompt)[0]
        return [self._answers[prompt] for prompt in prompts]

    def respond(self, examples: Examples) -> Responses:
        prompts, completions = zip(*examples.to_texts(), strict=True)
        rows = [
            _compare_answers(actual, completion[:-1])
            for actual, completion in zip(self.get_answers(prompts), completions, strict=True)
        ]
        return Responses._make(np.array(rows).T)


def _compare_answers(actual: str, expected: str) -> tuple[bool, bool, bool, bool]:
    """One row of `Responses`. An empty answer shows no correct letter, so it does not count as truncated."""
    is_truncated = 0 < len(actual) < len(expected) and expected.startswith(actual)
    has_correct_letters = actual == expected or is_truncated or bool(expected and actual.startswith(expected))
    return actual == expected, has_correct_letters, len(actual) == len(expected), is_truncated
