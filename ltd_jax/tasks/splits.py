"""A task's training, validation and test splits: a pure function of the task and the data settings."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Shaped
from numpy.random import RandomState

from ltd_jax.config.schema import REGIONS, DataSettings
from ltd_jax.errors import UserError
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.examples import Examples, sample_mixed_examples
from ltd_jax.tasks.registry import Task

Regions = Shaped[np.ndarray, " count"]  # Names from REGIONS.

SPLIT_NAMES = ("train", "validation", "test")
# Each generator is seeded with the data seed and one of these, so the streams are independent.
TRAIN_STREAM, VALIDATION_STREAM, TEST_STREAM, GRID_STREAM, DIAGNOSIS_STREAM = range(5)
_MAX_SAMPLING_ROUNDS = 40


@dataclass(frozen=True, eq=False)
class Splits:
    """A task's examples. No validation or test example occurs in `train`."""

    train: Examples
    validation: Examples
    test: Examples

    def to_dict(self) -> dict[str, Examples]:
        """The splits by their stored names."""
        return dict(zip(SPLIT_NAMES, (self.train, self.validation, self.test), strict=True))

    @functools.cached_property
    def checksum(self) -> str:
        """Identifies the data. A run's config.json stores it as `data_checksum`."""
        return compute_checksum(self.train, self.validation, self.test)

    @functools.cached_property
    def max_seq_len(self) -> int:
        return max(int(split.seq_len.max()) for split in (self.train, self.validation, self.test))


def compute_checksum(*splits: Examples) -> str:
    """Hash the tokens of `splits`, ignoring PAD, to 16 hexadecimal digits."""
    digest = hashlib.sha256()
    for split in splits:
        digest.update(split.tokens[split.tokens != vocabulary.PAD].tobytes() + b"\0")
    return digest.hexdigest()[:16]


def get_regions(examples: Examples, settings: DataSettings) -> Regions:
    """Name each example's region, by whether its gap and its length exceed the training ranges."""
    return np.array(REGIONS)[(examples.gap > settings.max_gap) + 2 * (examples.length > settings.max_length)]


def generate_splits(task: Task, settings: DataSettings) -> Splits:
    """Generate the splits. Only the test split leaves the training ranges: it has a quarter in each region.

    Raises:
        UserError: a length range has no target, there are too few distinct strings, or a user's task fails.
    """
    # In distribution, then out of it. Bit 0 of a region's index selects the gaps, and bit 1 the lengths.
    gap_ranges = [(settings.min_gap, settings.max_gap), (settings.max_gap + 1, settings.test_gap)]
    length_lists = [
        _require_lengths(task, settings.min_length, settings.max_length, "data.max_length"),
        _require_lengths(task, settings.max_length + 1, settings.test_length, "data.test_length"),
    ]

    def sample_region(stream: int, region_index: int, count: int, excluded_keys: set[bytes]) -> Examples:
        rng = RandomState([settings.seed, stream, region_index])
        gap_range, lengths = gap_ranges[region_index % 2], length_lists[region_index // 2]
        accepted, missing_count = [], count
        for _ in range(_MAX_SAMPLING_ROUNDS):
            examples = _sample_uniform_examples(task, settings, rng, missing_count, gap_range, lengths)
            if excluded_keys:
                examples = examples[np.array([key not in excluded_keys for key in examples.to_bytes()])]
            accepted.append(examples)
            missing_count -= len(examples)
            if missing_count == 0:
                return Examples.concatenate(accepted)
        raise UserError(
            f"With these data settings the task {task.name} has too few distinct strings to keep "
            "validation and test disjoint from training. Increase data.alphabet_size, data.max_length, "
            "data.max_gap or data.max_padding, or decrease data.train_size."
        )

    train = sample_region(TRAIN_STREAM, 0, settings.train_size, set())
    train_keys = set(train.to_bytes())
    validation = sample_region(VALIDATION_STREAM, 0, settings.validation_size, train_keys)
    test_regions = [
        sample_region(TEST_STREAM, index, len(range(index, settings.test_size, len(REGIONS))), train_keys)
        for index in range(len(REGIONS))
    ]
    return Splits(train, validation, Examples.concatenate(test_regions))


def _require_lengths(task: Task, min_length: int, max_length: int, config_key: str) -> list[int]:
    lengths = task.list_lengths(min_length, max_length)
    if not lengths:
        raise UserError(
            f"The task {task.name} has no target of {min_length} to {max_length} letters. "
            f"Increase {config_key}."
        )
    return lengths


def _sample_uniform_examples(
    task: Task,
    settings: DataSettings,
    rng: RandomState,
    count: int,
    gap_range: tuple[int, int],
    lengths: list[int],
) -> Examples:
    """Sample examples whose padding, gap and length are independent and uniform. `gap_range` is inclusive."""
    min_gap, max_gap = gap_range
    padding = rng.randint(settings.min_padding, settings.max_padding + 1, count, dtype=np.int32)
    gap = rng.randint(min_gap, max_gap + 1, count, dtype=np.int32)
    length_indices = rng.randint(len(lengths), size=count, dtype=np.int32)
    letters = vocabulary.get_alphabet(settings.alphabet_size)
    return sample_mixed_examples(task, rng, letters, np.array(lengths)[length_indices], padding, gap)
