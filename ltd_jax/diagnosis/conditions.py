"""The examples of each probe. A condition sets one factor; the others span their training ranges."""

import bisect
import zlib
from dataclasses import dataclass

import numpy as np

from ltd_jax.config.schema import DataSettings
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.tasks.examples import Examples, sample_mixed_examples
from ltd_jax.tasks.registry import Task
from ltd_jax.workdir.diagnosis import Condition

# Enough draws to include the largest prompts of the paper's training ranges.
_FACTOR_POOL_SIZE = 100_000


@dataclass(frozen=True)
class ExampleSampler:
    """A sample is a function of the data seed and of its arguments."""

    task: Task
    settings: DataSettings
    lengths: list[int]  # The task's valid target lengths, from the shortest in training up to the cap.

    @property
    def trained_lengths(self) -> list[int]:
        return self.lengths[: bisect.bisect_right(self.lengths, self.settings.max_length)]

    @property
    def min_prompt_letters(self) -> int:
        return self.settings.min_padding + self.lengths[0] + self.settings.min_gap

    @property
    def max_prompt_letters(self) -> int:
        """Of a training prompt."""
        return self.settings.max_padding + self.trained_lengths[-1] + self.settings.max_gap

    def sample_examples(
        self, condition: Condition, value: int, count: int, start_index: int = 0, control_value: int = 0
    ) -> Examples:
        """Sample `count` examples of `condition` at `value`.

        Args:
            start_index: the number of examples already sampled, so that further ones are independent.
            control_value: for a control, the gap or the length that replaces `value`.
        """
        settings = self.settings
        # A control draws the same factors as its probe, so that their prompt sizes match row by row.
        factor = condition.partition("_")[0]
        rng = np.random.RandomState(
            [settings.seed, splits.DIAGNOSIS_STREAM, zlib.crc32(factor.encode()), value, start_index]
        )
        is_in_range = condition == "padding_control" and value <= self.max_prompt_letters
        pool_size = _FACTOR_POOL_SIZE if is_in_range else count
        padding = rng.randint(settings.min_padding, settings.max_padding + 1, pool_size)
        gap = rng.randint(settings.min_gap, settings.max_gap + 1, pool_size)
        length = rng.choice(self.trained_lengths, pool_size)
        match condition:
            case "padding":
                padding = np.maximum(value - length - gap, settings.min_padding)
            case "padding_control" if is_in_range:
                letter_counts = padding + length + gap
                rows = np.resize(np.flatnonzero(letter_counts >= min(value, letter_counts.max())), count)
                padding, length, gap = padding[rows], length[rows], gap[rows]
            case "padding_control":
                gap = value - length - padding
            case "gap":
                gap[:] = value
            case "gap_control":
                gap[:], padding = control_value, padding + value - control_value
            case "length":
                length[:] = value
            case "length_control":
                length[:], gap = control_value, gap + value - control_value
            case "length_padding_control":
                length[:], padding = control_value, padding + value - control_value
        letters = vocabulary.get_alphabet(settings.alphabet_size)
        return sample_mixed_examples(self.task, rng, letters, length, padding, gap)
