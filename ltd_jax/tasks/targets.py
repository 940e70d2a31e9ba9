"""The built-in tasks' samplers. Each draws `count` targets of `length` tokens from the alphabet `letters`.

They use `RandomState`, whose streams NumPy has frozen, so a seed gives the same data in every NumPy version.
"""

import numpy as np
from numpy.random import RandomState

from ltd_jax.tasks import answers
from ltd_jax.tasks.vocabulary import CASE_OFFSET, FIRST_LOWERCASE, Letters, Tokens


def sample_letters(rng: RandomState, count: int, length: int, letters: Letters) -> Tokens:
    """Sample independent, uniform letters."""
    return letters[rng.randint(len(letters), size=(count, length), dtype=np.uint8)]


def sample_corrupted_palindromes(rng: RandomState, count: int, length: int, letters: Letters) -> Tokens:
    """Sample palindromes of `length + 1` letters, and delete one letter of each. `length` is odd."""
    left_halves = sample_letters(rng, count, (length + 1) // 2, letters)
    return _delete_random_letter(rng, np.hstack([left_halves, left_halves[:, ::-1]]))


def list_unit_lengths(length: int) -> list[int]:
    """The divisors of `length` other than 1 and itself."""
    return [divisor for divisor in range(2, length // 2 + 1) if length % divisor == 0]


def sample_repeated_units(rng: RandomState, count: int, length: int, letters: Letters) -> Tokens:
    """Sample repetitions of a unit, whose length is uniform over `list_unit_lengths(length)`."""
    unit_lengths = list_unit_lengths(length)
    unit_length_indices = rng.randint(len(unit_lengths), size=count, dtype=np.int32)
    targets = np.empty((count, length), np.uint8)
    for index, unit_length in enumerate(unit_lengths):
        rows = np.flatnonzero(unit_length_indices == index)
        while len(rows):  # Reject the units that are themselves periodic.
            units = sample_letters(rng, len(rows), unit_length, letters)
            targets[rows] = np.tile(units, length // unit_length)
            rows = rows[answers.find_unit_lengths(units) < unit_length]
    return targets


def sample_corrupted_dyck_words(rng: RandomState, count: int, length: int, letters: Letters) -> Tokens:
    """Sample uniform Dyck words of `length + 1` letters, and delete one letter of each. `length` is odd."""
    pair_count, rows = (length + 1) // 2, np.arange(count)
    word_length = 2 * pair_count
    # Cycle lemma: of the rotations of a shuffle of n openers and n + 1 closers, exactly one is a Dyck word
    # followed by a closer. So a uniform shuffle gives a uniform bracket structure.
    shuffled = rng.random_sample((count, word_length + 1)).argsort(axis=1, kind="stable") < pair_count
    rotation = np.where(shuffled, 1, -1).cumsum(axis=1).argmin(axis=1) + 1
    rotated_indices = (rotation[:, None] + np.arange(word_length)) % (word_length + 1)
    is_opener = np.take_along_axis(shuffled, rotated_indices, axis=1)

    words = sample_letters(rng, count, word_length, letters[letters >= FIRST_LOWERCASE])
    stack, depth = np.zeros((count, pair_count + 2), np.uint8), np.zeros(count, int)
    for index in range(word_length):
        stack[rows, depth + 1] = words[:, index]
        is_closer = ~is_opener[:, index]
        words[is_closer, index] = stack[rows, depth][is_closer] - CASE_OFFSET
        depth += 2 * is_opener[:, index] - 1
    return _delete_random_letter(rng, words)


def _delete_random_letter(rng: RandomState, words: Tokens) -> Tokens:
    count, length = words.shape
    deleted_index = rng.randint(length, size=(count, 1), dtype=np.int32)
    return words[np.arange(length) != deleted_index].reshape(count, length - 1)
