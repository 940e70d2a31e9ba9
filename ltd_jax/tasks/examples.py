"""Tokenized strings of the form `padding 1 target 1 gap 2 answer 2`: their container, parser and sampler."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool
from numpy.random import RandomState

from ltd_jax import limits
from ltd_jax.errors import UserError
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.targets import sample_letters
from ltd_jax.tasks.vocabulary import MARKER_1, MARKER_2, PAD, START, VOCAB_SIZE, Counts, Letters, Tokens

PROMPT_PATTERN = re.compile(r"([a-zA-Z]*)1([a-zA-Z]+)1([a-zA-Z]*)2")
_PROMPT_SPECIAL_TOKEN_COUNT = 4  # START and three markers.
_ANSWER_BLOCK_SIZE = 2_048


@dataclass(frozen=True, eq=False)
class Examples:
    """Examples in columnar form. Indexing by a slice, an index array or a mask selects rows.

    Attributes:
        tokens: For each example START, the string, and then PAD.
        padding: The number of letters before the target, which are unrelated to the PAD token.
        length: The number of letters in the target.
        gap: The number of letters between the target and the answer.
        completion_length: The number of letters in the answer, plus one for the closing `2`.
    """

    tokens: Tokens
    padding: Counts
    length: Counts
    gap: Counts
    completion_length: Counts

    @classmethod
    def from_texts(cls, prompts: Sequence[str], completions: Sequence[str]) -> Self:
        """Tokenize pairs of prompt and completion. Raises UserError for a malformed prompt."""
        padding, length, gap = np.array([list(map(len, parse_prompt(text))) for text in prompts], np.int32).T
        texts = [f" {prompt}{completion}" for prompt, completion in zip(prompts, completions, strict=True)]
        tokens = vocabulary.encode_texts(texts)
        tokens[:, 0] = START  # Replaces the leading space.
        return cls(tokens, padding, length, gap, np.array(list(map(len, completions)), np.int32))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`, padded to the longest sequence."""
        seq_len = max(part.seq_len.max(initial=1) for part in parts)
        return cls(
            np.concatenate([vocabulary.pad_tokens(part.tokens, seq_len) for part in parts]),
            np.concatenate([part.padding for part in parts]),
            np.concatenate([part.length for part in parts]),
            np.concatenate([part.gap for part in parts]),
            np.concatenate([part.completion_length for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Counts | Bool[np.ndarray, " count"]) -> "Examples":
        return Examples(
            self.tokens[rows],
            self.padding[rows],
            self.length[rows],
            self.gap[rows],
            self.completion_length[rows],
        )

    @property
    def prompt_seq_len(self) -> Counts:
        """The number of tokens in each prompt, including START."""
        return self.padding + self.length + self.gap + _PROMPT_SPECIAL_TOKEN_COUNT

    @property
    def seq_len(self) -> Counts:
        """The number of tokens in each example, including START and excluding PAD."""
        return self.prompt_seq_len + self.completion_length

    def to_texts(self) -> list[tuple[str, str]]:
        """Decode each example to its prompt and its completion."""
        return [
            (vocabulary.decode_tokens(row[1:prompt_end]), vocabulary.decode_tokens(row[prompt_end:end]))
            for row, prompt_end, end in zip(self.tokens, self.prompt_seq_len, self.seq_len, strict=True)
        ]

    def to_bytes(self) -> list[bytes]:
        """Each example's tokens without the trailing PAD, as a hashable key."""
        return np.ascontiguousarray(self.tokens).view(f"S{self.tokens.shape[1]}").ravel().tolist()

    def cap_gap(self, max_gap: int) -> "Examples":
        """Build the control for long gaps: move each gap's letters beyond `max_gap` before the padding.

        The completion keeps its position, so only the distance from target to answer changes.
        """
        excess = np.maximum(self.gap - max_gap, 0)
        tokens = self.tokens.copy()
        for row, shift, gap_end in zip(tokens, excess, self.prompt_seq_len - 1, strict=True):
            row[1:gap_end] = np.concatenate([row[gap_end - shift : gap_end], row[1 : gap_end - shift]])
        return Examples(tokens, self.padding + excess, self.length, self.gap - excess, self.completion_length)


def parse_prompt(prompt: str) -> tuple[str, str, str]:
    """Split `prompt` into its padding, target and gap. Raises UserError if it is malformed."""
    match = PROMPT_PATTERN.fullmatch(prompt)
    if not match:
        raise UserError(
            f"The prompt {prompt!r:.80} is not in the language: "
            "expected padding 1 target 1 gap 2, in letters and without spaces, such as xMP1wIy1oPlak2."
        )
    return match[1], match[2], match[3]


def sample_examples(
    task: Task,
    rng: RandomState,
    letters: Letters,
    length: int,
    padding: Counts,
    gap: Counts,
    split_size: int = 0,
) -> Examples:
    """Sample one example for each element of `padding` and `gap`.

    Args:
        task: Supplies the targets and the answers.
        rng: The targets are drawn first, so they do not depend on the values of `padding` and `gap`.
        letters: The alphabet.
        length: The length of every target.
        padding: The length of each example's padding.
        gap: The length of each example's gap.
        split_size: The number of examples that will share one array with these, for the memory limit.

    Raises:
        UserError: a user's task fails, returns letters outside `letters`, or exceeds the memory limit.
    """
    count = len(padding)
    targets = task.sample_targets(rng, count, length, letters)
    if task.is_built_in:
        answers = task.compute_answers(targets)
    else:
        answers = _compute_answers_in_blocks(task, targets, max(count, split_size))
    _check_alphabet(task, letters, targets, answers)

    rows, prompt_seq_len = np.arange(count), padding + length + gap + _PROMPT_SPECIAL_TOKEN_COUNT
    answer_length = (answers != PAD).sum(axis=1, dtype=np.int32)
    # Fill each prompt with random letters. Those that are not overwritten are the padding and the gap.
    tokens = sample_letters(rng, count, prompt_seq_len.max() + answers.shape[1] + 1, letters)
    tokens *= np.arange(tokens.shape[1]) < prompt_seq_len[:, None]
    tokens[rows[:, None], padding[:, None] + 2 + np.arange(length)] = targets
    tokens[rows[:, None], prompt_seq_len[:, None] + np.arange(answers.shape[1])] = answers
    tokens[:, 0] = START
    tokens[rows, padding + 1] = tokens[rows, padding + length + 2] = MARKER_1
    tokens[rows, prompt_seq_len - 1] = tokens[rows, prompt_seq_len + answer_length] = MARKER_2
    return Examples(tokens, padding, np.full(count, length, np.int32), gap, answer_length + 1)


def sample_mixed_examples(
    task: Task, rng: RandomState, letters: Letters, length: Counts, padding: Counts, gap: Counts
) -> Examples:
    """Like `sample_examples`, with a target length for each example."""
    # The samplers are vectorized over one length, so sample by length and then restore the row order.
    rows_by_length = {value: np.flatnonzero(length == value) for value in np.unique(length).tolist()}
    parts = [
        sample_examples(task, rng, letters, value, padding[rows], gap[rows], split_size=len(length))
        for value, rows in rows_by_length.items()
    ]
    return Examples.concatenate(parts)[np.argsort(np.concatenate(list(rows_by_length.values())))]


def _compute_answers_in_blocks(task: Task, targets: Tokens, split_size: int) -> Tokens:
    """Check the memory limit after each block, before every row is padded to one very long answer."""
    blocks = []
    for start in range(0, len(targets), _ANSWER_BLOCK_SIZE):
        blocks.append(task.compute_answers(targets[start : start + _ANSWER_BLOCK_SIZE]))
        letter_count = targets.shape[1] + blocks[-1].shape[1]
        limits.check_limit(
            f"The task {task.name} has a target and answer of {letter_count:,} letters. "
            f"The token count of {split_size:,} such strings",
            letter_count * split_size,
            limits.MAX_DATA_TOKENS,
            "Decrease data.train_size, or shorten the answers.",
        )
    max_answer_length = max(block.shape[1] for block in blocks)
    return np.concatenate([vocabulary.pad_tokens(block, max_answer_length) for block in blocks])


def _check_alphabet(task: Task, letters: Letters, targets: Tokens, answers: Tokens) -> None:
    is_allowed = np.isin(np.arange(VOCAB_SIZE), [PAD, *letters])
    if is_allowed[targets].all() and is_allowed[answers].all():
        return
    row = np.argmin(is_allowed[np.hstack([targets, answers])].all(axis=1))
    alphabet, target, answer = map(vocabulary.decode_tokens, (letters, targets[row], answers[row]))
    raise UserError(
        f"The task {task.name} leaves the alphabet {alphabet}: the target {target!r} has the answer "
        f"{answer.rstrip('?')!r}. Use only those letters, or increase data.alphabet_size."
    )
