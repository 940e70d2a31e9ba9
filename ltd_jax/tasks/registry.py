"""The `Task` type, and the paper's nine tasks by name."""

from collections.abc import Callable
from dataclasses import dataclass

from numpy.random import RandomState

from ltd_jax.errors import UserError, make_unknown_name_error
from ltd_jax.tasks import answers, targets, vocabulary
from ltd_jax.tasks.vocabulary import Letters, Tokens


def any_length(length: int) -> bool:
    """The default length predicate, which allows every length."""
    return True


@dataclass(frozen=True)
class Task:
    """A function from target to answer, and a distribution of targets.

    Attributes:
        name: The name in configs, run directories and reports.
        compute_answers: Maps targets of one length to their answers, right-padded with PAD.
        sample_targets: Maps `(rng, count, length, letters)` to `count` targets of that length.
        allows_length: Whether the task has targets of a length.
        target_description: The task's domain, for error messages.
        is_built_in: False for a user's task.
    """

    name: str
    compute_answers: Callable[[Tokens], Tokens]
    sample_targets: Callable[[RandomState, int, int, Letters], Tokens] = targets.sample_letters
    allows_length: Callable[[int], bool] = any_length
    target_description: str = "one or more letters"
    is_built_in: bool = True

    def answer(self, target: str) -> str:
        """Compute the answer to one `target`, without the closing `2`.

        Raises:
            UserError: `target` is outside the task's domain.
        """
        if target.isascii() and target.isalpha() and self.allows_length(len(target)):
            [tokens] = self.compute_answers(vocabulary.encode_texts([target]))
            if answers.UNDEFINED not in tokens:
                return vocabulary.decode_tokens(tokens[tokens != vocabulary.PAD])
        raise UserError(
            f"Invalid target {target!r} for the task {self.name}: expected {self.target_description}."
        )

    def list_lengths(self, min_length: int, max_length: int) -> list[int]:
        """The allowed target lengths from `min_length` to `max_length`, inclusive."""
        return [length for length in range(min_length, max_length + 1) if self.allows_length(length)]


def _is_odd(length: int) -> bool:
    return length % 2 == 1


def _is_composite(length: int) -> bool:
    return bool(targets.list_unit_lengths(length))


TASKS = {
    task.name: task
    for task in [
        Task("base", answers.copy_letters),
        Task("rev", answers.reverse_letters),
        Task("even", answers.reverse_if_odd_length),
        Task("odd", answers.select_odd_count_letters),
        Task("sort", answers.sort_letters),
        Task(
            "pal",
            answers.repair_palindrome,
            targets.sample_corrupted_palindromes,
            _is_odd,
            "an even-length palindrome with one letter deleted, such as abcca",
        ),
        Task("case", answers.swap_case),
        Task(
            "period",
            answers.extract_repeated_unit,
            targets.sample_repeated_units,
            _is_composite,
            "a repeated unit of two or more letters, such as abab",
        ),
        Task(
            "dyck",
            answers.repair_dyck_word,
            targets.sample_corrupted_dyck_words,
            _is_odd,
            "a Dyck word with one letter deleted, such as abB",
        ),
    ]
}


def get_built_in_task(name: str) -> Task:
    """Look up a built-in task by its case-insensitive `name`. Raises UserError for an unknown one."""
    if name.lower() not in TASKS:
        raise make_unknown_name_error("task", name, TASKS, "Specify a user's task as file.py:function.")
    return TASKS[name.lower()]
