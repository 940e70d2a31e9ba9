"""The built-in tasks' functions from target to answer, vectorized over targets of one length.

Answers are right-padded with PAD. A target outside a task's domain gets an answer that contains UNDEFINED.
"""

import numpy as np
from jaxtyping import Bool, UInt8

from ltd_jax.tasks.vocabulary import CASE_OFFSET, FIRST_LOWERCASE, MARKER_1, PAD, VOCAB_SIZE, Counts, Tokens

UNDEFINED = MARKER_1


def copy_letters(targets: Tokens) -> Tokens:
    return targets


def reverse_letters(targets: Tokens) -> Tokens:
    return targets[:, ::-1]


def reverse_if_odd_length(targets: Tokens) -> Tokens:
    return reverse_letters(targets) if targets.shape[1] % 2 else targets


def sort_letters(targets: Tokens) -> Tokens:
    return np.sort(targets, axis=1)


def swap_case(tokens: UInt8[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    return np.where(tokens >= FIRST_LOWERCASE, tokens - CASE_OFFSET, tokens + CASE_OFFSET)


def select_odd_count_letters(targets: Tokens) -> Tokens:
    """The letters that occur an odd number of times in each target, in order of first occurrence."""
    rows = np.arange(len(targets))
    is_pending = np.zeros((len(targets), VOCAB_SIZE), bool)
    for letter in targets.T:
        is_pending[rows, letter] ^= True
    answers, answer_lengths = np.zeros_like(targets), np.zeros(len(targets), int)
    for letter in targets.T:
        is_selected = is_pending[rows, letter]
        is_pending[rows, letter] = False
        answers[rows, answer_lengths] = np.where(is_selected, letter, PAD)
        answer_lengths += is_selected
    return answers


def find_unit_lengths(targets: Tokens) -> Counts:
    """For each target, the length of the shortest unit whose repetition equals it."""
    length = targets.shape[1]
    unit_lengths = np.full(len(targets), length)
    for period in range(length // 2, 0, -1):
        if length % period == 0:
            unit_lengths[(targets[:, period:] == targets[:, :-period]).all(axis=1)] = period
    return unit_lengths


def extract_repeated_unit(targets: Tokens) -> Tokens:
    """The shortest unit of each target. Defined if it has two or more letters and repeats."""
    unit_lengths, length = find_unit_lengths(targets), targets.shape[1]
    units = np.where(np.arange(length) < unit_lengths[:, None], targets, PAD)
    return _mark_undefined(units, is_defined=(unit_lengths >= 2) & (unit_lengths < length))


def repair_palindrome(targets: Tokens) -> Tokens:
    """The even-length palindrome that one insertion makes of each target."""
    # The deletion left one half intact, so the palindrome is the mirror of the left or of the right half.
    half_length = (targets.shape[1] + 1) // 2
    left, right = targets[:, :half_length], targets[:, -half_length:]
    from_left = np.hstack([left, reverse_letters(left)])
    from_right = np.hstack([reverse_letters(right), right])
    answers = np.where(is_one_insertion(targets, from_left)[:, None], from_left, from_right)
    return _mark_undefined(answers, is_defined=is_one_insertion(targets, answers))


def repair_dyck_word(targets: Tokens) -> Tokens:
    """The Dyck word that the rightmost valid insertion makes of each target."""
    # An insertion after the first mismatch cannot repair it, and one just before it does if any does.
    mismatch_index, innermost_opener = _find_first_mismatch(targets)
    count, length = targets.shape
    mismatched_closer = targets[np.arange(count), np.minimum(mismatch_index, length - 1)]
    is_closer_missing = 2 * (targets >= FIRST_LOWERCASE).sum(axis=1) > length
    inserted_letter = swap_case(np.where(is_closer_missing, innermost_opener, mismatched_closer))
    is_inserted = np.arange(length + 1) == mismatch_index[:, None]
    answers = np.empty((count, length + 1), np.uint8)
    answers[is_inserted], answers[~is_inserted] = inserted_letter, targets.ravel()
    return _mark_undefined(answers, is_defined=is_dyck_word(answers))


def is_one_insertion(
    targets: Tokens, words: UInt8[np.ndarray, "count seq_len+1"]
) -> Bool[np.ndarray, " count"]:
    """Whether each row of `words` is its row of `targets` with one letter inserted."""
    prefix_length = np.logical_and.accumulate(targets == words[:, :-1], axis=1).sum(axis=1)
    suffix_length = np.logical_and.accumulate((targets == words[:, 1:])[:, ::-1], axis=1).sum(axis=1)
    return prefix_length + suffix_length >= targets.shape[1]


def is_dyck_word(words: Tokens) -> Bool[np.ndarray, " count"]:
    """Whether each word is balanced, where a lowercase letter opens a bracket and its uppercase closes it."""
    mismatch_index, innermost_opener = _find_first_mismatch(words)
    return (mismatch_index == words.shape[1]) & (innermost_opener == PAD)


def _find_first_mismatch(words: Tokens) -> tuple[Counts, UInt8[np.ndarray, " count"]]:
    """The index of the first unmatched closer (or the length), and the innermost opener there (or PAD)."""
    count, length = words.shape
    rows, depth, mismatch_index = np.arange(count), np.zeros(count, int), np.full(count, length)
    stack = np.zeros((count, length + 1), np.uint8)
    for index, letter in enumerate(words.T):
        is_opener = letter >= FIRST_LOWERCASE
        is_mismatch = ~is_opener & (stack[rows, depth] != letter + CASE_OFFSET)
        mismatch_index[(mismatch_index == length) & is_mismatch] = index
        stack[rows, depth + 1] = letter
        depth += (mismatch_index == length) * (2 * is_opener - 1)
    return mismatch_index, stack[rows, depth]


def _mark_undefined(answers: Tokens, is_defined: Bool[np.ndarray, " count"]) -> Tokens:
    return np.where(is_defined[:, None], answers, UNDEFINED)
