"""Which prompt letters each completion token depends on: in the model, and in the task's definition."""

import numpy as np
from jaxtyping import Bool, Float, UInt8

from ltd_jax.diagnosis.trained_subject import TrainedSubject
from ltd_jax.tasks import answers, vocabulary
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.vocabulary import FIRST_LOWERCASE, MARKER_2, Letters
from ltd_jax.workdir.diagnosis import Cause, DependencyMap

_REPLACEMENT_COUNT = 4
_MAX_FILLER_COUNT = 48  # Of a long padding and gap, only this many evenly spaced letters are changed.
_MAX_OVERRUN_TOKENS = 4


def compute_dependency_map(
    subject: TrainedSubject, task: Task, letters: Letters, example: Examples, cause: Cause | None
) -> DependencyMap:
    """Change each prompt letter of the one `example`, and measure the change in the model's own completion.

    The model's completion is used, because a true token that it gets wrong has no probability to lose.

    Raises:
        ProbeUnavailableError, UserError: the model or the task fails on a changed prompt.
    """
    [(prompt, completion)] = example.to_texts()
    max_new_tokens = example.completion_length + _MAX_OVERRUN_TOKENS
    [predicted] = subject.evaluator.generate_completions(subject.flat_params, example, max_new_tokens)
    target_start = int(example.padding[0]) + 1
    target_indices = range(target_start, target_start + int(example.length[0]))
    filler_indices = [
        index for index, text in enumerate(prompt) if text.isalpha() and index not in target_indices
    ]
    stride = max(1, -(-len(filler_indices) // _MAX_FILLER_COUNT))
    indices = sorted([*target_indices, *filler_indices[::stride]])

    [prompt_tokens] = vocabulary.encode_texts([prompt])
    target, rng = prompt_tokens[target_indices], np.random.RandomState(0)
    replacements = np.array(
        [_sample_replacements(rng, letters, target, prompt_tokens[index]) for index in indices]
    )
    expected = np.zeros((len(completion), len(indices)))
    for column, index in enumerate(indices):
        if index in target_indices:
            changes = _find_answer_changes(
                task, target, index - target_start, replacements[column], completion
            )
            expected[:, column] = changes.mean(axis=0)
    measured = _measure_probability_drops(
        subject, Examples.from_texts([prompt], [predicted]), indices, replacements
    )
    return DependencyMap(
        cause=cause,
        prompt=prompt,
        completion=completion,
        predicted=predicted,
        prompt_indices=indices,
        measured=np.rint(100 * measured).astype(int).tolist(),
        expected=np.rint(100 * expected).astype(int).tolist(),
    )


def _sample_replacements(
    rng: np.random.RandomState, letters: Letters, target: UInt8[np.ndarray, " length"], letter: int
) -> UInt8[np.ndarray, " replacement"]:
    """If possible, new letters of the same case, so that an opening bracket stays an opening one."""
    others = letters[letters != letter]
    same_case = others[(others >= FIRST_LOWERCASE) == (letter >= FIRST_LOWERCASE)]
    unused = np.setdiff1d(same_case, [target, answers.swap_case(target)])
    candidates = next(candidates for candidates in (unused, same_case, others) if len(candidates))
    return np.resize(rng.permutation(candidates), _REPLACEMENT_COUNT)


def _measure_probability_drops(
    subject: TrainedSubject,
    example: Examples,
    indices: list[int],
    replacements: UInt8[np.ndarray, "letter replacement"],
) -> Float[np.ndarray, "token letter"]:
    examples = example[np.zeros(1 + replacements.size, int)]  # Row 0 stays unchanged.
    positions = 1 + np.repeat(indices, _REPLACEMENT_COUNT)  # After START.
    examples.tokens[np.arange(1, len(examples)), positions] = replacements.ravel()
    losses = subject.score_examples(examples).token_losses
    drops = -np.expm1(np.minimum(losses[0] - losses[1:], 0))
    return drops.reshape(*replacements.shape, -1).mean(axis=1).T


def _find_answer_changes(
    task: Task,
    target: UInt8[np.ndarray, " length"],
    index: int,
    replacements: UInt8[np.ndarray, " replacement"],
    completion: str,
) -> Bool[np.ndarray, "replacement token"]:
    """Which tokens of the true completion differ once `target[index]` is replaced.

    One changed letter can leave the task's domain, as in a palindrome. The letter is then replaced wherever
    it occurs or, as a bracket needs, in both cases.
    """
    letter, column = target[index], replacements[:, None]
    single = np.where(np.arange(len(target)) == index, column, target)
    everywhere = np.where(target == letter, column, target)
    both_cases = np.where(answers.swap_case(target) == letter, answers.swap_case(column), everywhere)
    for targets in (single, everywhere, both_cases):
        changed = task.compute_answers(targets)
        if answers.UNDEFINED not in changed:
            break
    changed = vocabulary.pad_tokens(changed, max(changed.shape[1] + 1, len(completion)))
    changed[np.arange(len(changed)), np.count_nonzero(changed, axis=1)] = MARKER_2
    return changed[:, : len(completion)] != vocabulary.encode_texts([completion])
