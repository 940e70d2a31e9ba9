"""Training batches: a pure function of the examples, the seed and the step.

Examples are sorted by sequence length into buckets of equal count, and step `s` samples bucket
`s % bucket_count`. So runs on different tasks share shapes, and each example is still seen once per epoch.
During a curriculum, a step samples with replacement from its bucket's examples with short enough targets.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8

from ltd_jax.config.schema import DataSettings
from ltd_jax.data.curriculum import Curriculum, get_copy_length_distribution
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.examples import Examples

ExampleIndices = Int[np.ndarray, " examples"]

_UNIFORM_BLOCK_STEPS = 64  # Seeding a generator costs more than one step's samples.
_CURRICULUM_STREAM = 2**31  # No bucket has this index.
_QUANTILE_MARGIN = 0.02
_EXTRA_TOKEN_COUNT = 6  # START, four markers, and the letter that `pal` and `dyck` insert.


@functools.lru_cache(maxsize=32)
def get_bucket_seq_lens(examples: Examples, data: DataSettings, bucket_count: int) -> tuple[int, ...]:
    """The padded length of each bucket: that of the copy task plus a margin, or more if `examples` need it.

    Lengths that rarely depend on the task let tasks share one compiled step.
    """
    buckets = _split_into_buckets(examples, bucket_count)
    quantiles = np.minimum(np.arange(1, len(buckets) + 1) / len(buckets) + _QUANTILE_MARGIN, 1)
    copy_seq_lens = np.searchsorted(get_copy_length_distribution(data, data.max_length), quantiles)
    max_seq_lens = examples.seq_len[[indices[-1] for indices in buckets]]
    return tuple(np.maximum(copy_seq_lens + _EXTRA_TOKEN_COUNT, max_seq_lens).tolist())


@functools.lru_cache(maxsize=32)
def _split_into_buckets(examples: Examples, bucket_count: int) -> list[ExampleIndices]:
    return np.array_split(np.argsort(examples.seq_len, kind="stable"), min(bucket_count, len(examples)))


class BatchSampler:
    """One run's batches, with random access by step. Every step range is half-open."""

    def __init__(
        self,
        examples: Examples,
        bucket_seq_lens: Sequence[int],
        batch_size: int,
        seed: int,
        curriculum: Curriculum | None = None,
    ) -> None:
        self._examples, self._batch_size, self._seed = examples, batch_size, seed
        self._seq_len, self._curriculum = max(bucket_seq_lens), curriculum
        self._buckets = _split_into_buckets(examples, len(bucket_seq_lens))
        self._get_permutation = functools.lru_cache(maxsize=2 * len(bucket_seq_lens))(self._shuffle_bucket)
        self._get_uniform_block = functools.lru_cache(maxsize=1)(self._sample_uniform_block)

    def get_tokens(self, start_step: int, stop_step: int) -> UInt8[np.ndarray, "steps batch seq_len"]:
        """Padded to the longest bucket's length."""
        indices = self.get_example_indices(start_step, stop_step)
        tokens = vocabulary.pad_tokens(self._examples.tokens.take(indices.ravel(), axis=0), self._seq_len)
        return tokens.reshape(*indices.shape, -1)

    def get_bucket_indices(self, start_step: int, stop_step: int) -> Int[np.ndarray, " steps"]:
        steps, bucket_count = np.arange(start_step, stop_step), len(self._buckets)
        indices = steps % bucket_count
        if self._curriculum and len(curriculum_steps := steps[steps < self._curriculum.step_count]):
            indices[: len(curriculum_steps)] = self._curriculum.get_bucket_indices(
                curriculum_steps, bucket_count
            )
        return indices

    def get_example_indices(self, start_step: int, stop_step: int) -> Int[np.ndarray, "steps batch"]:
        indices = self._get_epoch_indices(start_step, stop_step)
        if not self._curriculum:
            return indices
        steps = np.arange(start_step, min(stop_step, self._curriculum.step_count))
        max_lengths = self._curriculum.get_max_lengths(steps)
        bucket_indices = self.get_bucket_indices(start_step, stop_step)
        for offset, step in enumerate(steps.tolist()):
            candidates, lengths = self._buckets_by_target_length[bucket_indices[offset]]
            # A task may have no target that short. Its shortest ones are then used.
            max_length = max(lengths.dtype.type(max_lengths[offset]), lengths[0])
            uniform = self._get_uniform_block(step // _UNIFORM_BLOCK_STEPS)[step % _UNIFORM_BLOCK_STEPS]
            indices[offset] = candidates[
                (uniform * lengths.searchsorted(max_length, "right")).astype(np.intp)
            ]
        return indices

    def _get_epoch_indices(self, start_step: int, stop_step: int) -> Int[np.ndarray, "steps batch"]:
        """The batches without a curriculum: consecutive slices of each bucket's shuffled epochs."""
        bucket_count = len(self._buckets)
        indices = np.empty((stop_step - start_step, self._batch_size), np.intp)
        for first_step in range(start_step, min(stop_step, start_step + bucket_count)):
            batch_index, bucket_index = divmod(first_step, bucket_count)
            bucket_batches = indices[first_step - start_step :: bucket_count]
            bucket_size = len(self._buckets[bucket_index])
            first_epoch, start = divmod(batch_index * self._batch_size, bucket_size)
            stop = start + bucket_batches.size
            epochs = range(first_epoch, first_epoch - (-stop // bucket_size))
            permutations = [self._get_permutation(bucket_index, epoch) for epoch in epochs]
            order = permutations[0] if len(permutations) == 1 else np.concatenate(permutations)
            bucket_batches[:] = order[start:stop].reshape(bucket_batches.shape)
        return indices

    def _shuffle_bucket(self, bucket_index: int, epoch: int) -> ExampleIndices:
        return np.random.RandomState([self._seed, bucket_index, epoch]).permutation(
            self._buckets[bucket_index]
        )

    def _sample_uniform_block(self, block_index: int) -> Float[np.ndarray, "steps batch"]:
        rng = np.random.RandomState([self._seed, _CURRICULUM_STREAM, block_index])
        return rng.random_sample((_UNIFORM_BLOCK_STEPS, self._batch_size))

    @functools.cached_property
    def _buckets_by_target_length(self) -> list[tuple[ExampleIndices, Int[np.ndarray, " examples"]]]:
        """Each bucket's example indices sorted by target length, and those lengths."""
        lengths = self._examples.length
        buckets = [indices[np.argsort(lengths[indices], kind="stable")] for indices in self._buckets]
        return [(indices, lengths[indices]) for indices in buckets]


def stack_batches(
    samplers: Sequence[BatchSampler], start_step: int, stop_step: int
) -> UInt8[np.ndarray, "steps runs batch seq_len"]:
    """The batches of a group's runs."""
    return np.stack([sampler.get_tokens(start_step, stop_step) for sampler in samplers], axis=1)
