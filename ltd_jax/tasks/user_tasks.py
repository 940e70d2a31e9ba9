"""Adapts a user's function from target to answer to a `Task`, and validates what it returns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState

from ltd_jax import limits, user_code
from ltd_jax.errors import UserError
from ltd_jax.tasks import targets, vocabulary
from ltd_jax.tasks.registry import TASKS, Task, any_length, get_built_in_task
from ltd_jax.tasks.vocabulary import Letters, Tokens
from ltd_jax.user_code import ImportScope

AnswerFunction = Callable[[str], str]
TargetSampler = Callable[[np.random.Generator, int, str], str]

_DETERMINISM_SAMPLE_COUNT = 100


def with_targets[Function: AnswerFunction](
    sample: TargetSampler | None = None, lengths: Callable[[int], bool] = any_length
) -> Callable[[Function], Function]:
    """Create a decorator that sets the distribution of a task function's targets.

    Args:
        sample: `sample(rng, length, letters)` returns one target of `length` characters from the string
            `letters`, and draws only from the NumPy generator `rng`. The default samples uniform letters.
        lengths: `lengths(length)` returns whether the task has targets of that length.
    """

    def decorate(function: Function) -> Function:
        vars(function).update(sample_target=sample, allows_length=lengths)
        return function

    return decorate


def get_task(task: str | Task | AnswerFunction) -> Task:
    """Resolve `task`: a built-in name, `file.py:name`, `package.module:name`, a function or a `Task`.

    Raises:
        UserError: the name is unknown, or the reference cannot be imported or is not callable.
    """
    if isinstance(task, Task):
        return task
    if isinstance(task, str) and ":" not in task:
        return get_built_in_task(task)
    name, function, scope = user_code.load_definition(task, "task", reserved_names=TASKS)
    if not callable(function):
        raise UserError(f"The task {name} is not a function. Define it as: def {name}(target): return ...")
    sampler = getattr(function, "sample_target", None)
    length_predicate = getattr(function, "allows_length", any_length)
    return Task(
        name,
        functools.partial(_compute_answers, name, function, scope),
        functools.partial(_sample_targets, name, sampler, scope) if sampler else targets.sample_letters,
        functools.partial(_allows_length, name, length_predicate, scope),
        is_built_in=False,
    )


def _allows_length(task_name: str, predicate: Callable[[int], bool], scope: ImportScope, length: int) -> bool:
    with user_code.wrap_user_errors(f"The `lengths` of the task {task_name}", scope):
        return bool(predicate(length))


def _compute_answers(task_name: str, function: AnswerFunction, scope: ImportScope, tokens: Tokens) -> Tokens:
    target_texts, source = [vocabulary.decode_tokens(row) for row in tokens], f"The task {task_name}"
    with user_code.wrap_user_errors(source, scope):
        answers = [function(target) for target in target_texts]
        # The second pass runs in reverse order, which exposes state as well as randomness.
        repeated_answers = [function(target) for target in reversed(target_texts)][::-1]
    answer_tokens = _validate_and_encode(source, answers)
    for target, answer, repeated_answer in zip(target_texts, answers, repeated_answers, strict=True):
        if answer != repeated_answer:
            raise UserError(
                f"{source} returned {answer!r} and then {repeated_answer!r} for the target {target!r}. "
                "An answer must depend on the target alone: remove any randomness or state."
            )
    return answer_tokens


def _sample_targets(
    task_name: str,
    sampler: TargetSampler,
    scope: ImportScope,
    rng: RandomState,
    count: int,
    length: int,
    letters: Letters,
) -> Tokens:
    seed, alphabet = rng.randint(2**31, dtype=np.int64), vocabulary.decode_tokens(letters)
    source = f"The sampler of the task {task_name}"

    def sample_texts(text_count: int) -> list[str]:
        generator = np.random.default_rng(seed)
        with user_code.wrap_user_errors(source, scope):
            return [sampler(generator, length, alphabet) for _ in range(text_count)]

    texts = sample_texts(count)
    tokens = _validate_and_encode(source, texts)
    if sample_texts(min(count, _DETERMINISM_SAMPLE_COUNT)) != texts[:_DETERMINISM_SAMPLE_COUNT]:
        raise UserError(f"{source} is not deterministic. Draw random numbers only from its `rng` argument.")
    for text in texts:
        if len(text) != length:
            raise UserError(
                f"{source} returned {text!r} when asked for {length} letters. "
                "Declare the valid lengths with with_targets(sample, lengths=...)."
            )
    return tokens


def _validate_and_encode(source: str, texts: Sequence[Any]) -> Tokens:
    """Encode the return values of a user's function, which error messages call `source`."""
    for text in texts:
        if not isinstance(text, str) or not (text == "" or (text.isascii() and text.isalpha())):
            raise UserError(
                f"{source} returned {text!r:.80}, which leaves the alphabet. Return a string of a-z and A-Z."
            )
        limits.check_limit(f"{source} returned a string whose length", len(text), limits.MAX_ANSWER_LENGTH)
    return vocabulary.encode_texts(texts)
