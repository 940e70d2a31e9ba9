"""The length curriculum: the longest target and the bucket of each early step.

Neither depends on the task, so runs on different tasks still train in one group.
"""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from ltd_jax.config.schema import DataSettings, RunSettings

_INITIAL_LENGTH_COUNT = 3
# Its multiples, modulo 1, cover the unit interval evenly over any range of steps.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Curriculum:
    data: DataSettings
    step_count: int

    def get_max_lengths(self, steps: Int[np.ndarray, " steps"]) -> Int[np.ndarray, " steps"]:
        """The longest target allowed at each step. It grows with the square of the step."""
        initial_length = min(self.data.min_length + _INITIAL_LENGTH_COUNT - 1, self.data.max_length)
        growth = (self.data.max_length + 1 - initial_length) * (steps / self.step_count) ** 2
        return initial_length + growth.astype(int)

    def get_bucket_indices(
        self, steps: Int[np.ndarray, " steps"], bucket_count: int
    ) -> Int[np.ndarray, " steps"]:
        """Each bucket is sampled in proportion to its number of allowed examples on the copy task."""
        lengths = self.get_max_lengths(steps).tolist()
        fractions = np.array([_get_bucket_fractions(self.data, length, bucket_count) for length in lengths])
        return (fractions < (steps * _GOLDEN_RATIO % 1)[:, None]).sum(axis=1)


def create_curriculum(settings: RunSettings) -> Curriculum | None:
    step_count = settings.train.curriculum_steps
    return Curriculum(settings.data, step_count) if step_count else None


def get_copy_length_distribution(data: DataSettings, max_length: int) -> Float[np.ndarray, " letter_count"]:
    """The cumulative distribution of a copy example's letter count, for targets up to `max_length`."""
    counts = np.zeros(2 * data.max_length + 1)
    counts[2 * data.min_length : 2 * max_length + 1 : 2] = 1
    for minimum, maximum in [(data.min_padding, data.max_padding), (data.min_gap, data.max_gap)]:
        counts = np.convolve(counts, np.arange(maximum + 1) >= minimum)
    return counts.cumsum() / counts.sum()


@functools.lru_cache(maxsize=4096)
def _get_bucket_fractions(
    data: DataSettings, max_length: int, bucket_count: int
) -> Float[np.ndarray, " boundary"]:
    """The fraction of the allowed examples that lies below each boundary between two buckets."""
    full, allowed = (get_copy_length_distribution(data, length) for length in (data.max_length, max_length))
    return np.interp(np.arange(1, bucket_count) / bucket_count, np.r_[0, full], np.r_[0, allowed])
