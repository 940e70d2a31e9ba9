"""A group's input pipeline: a Grain dataset of chunks of batches, prefetched on a thread of its own.

It has no state to save. A batch is a function of its step, so a run resumes by starting the dataset there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Int, UInt8

from ltd_jax.data.batches import BatchSampler, stack_batches

# One thread, because a sampler caches the epoch that it is in.
_READ_OPTIONS = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)


class BatchChunk(NamedTuple):
    """A group's batches for consecutive steps."""

    start_step: int
    tokens: UInt8[np.ndarray, "steps runs batch seq_len"]
    bucket_indices: Int[np.ndarray, " steps"]
    token_counts: Int[np.ndarray, "steps runs"]  # Without START and padding.

    @property
    def stop_step(self) -> int:
        return self.start_step + len(self.tokens)

    def select_steps(self, start_step: int, stop_step: int) -> "BatchChunk":
        steps = slice(start_step - self.start_step, stop_step - self.start_step)
        return BatchChunk(
            start_step, self.tokens[steps], self.bucket_indices[steps], self.token_counts[steps]
        )


def load_chunk(samplers: Sequence[BatchSampler], start_step: int, stop_step: int) -> BatchChunk:
    tokens = stack_batches(samplers, start_step, stop_step)
    token_counts = np.count_nonzero(tokens[..., 1:], axis=(2, 3))
    return BatchChunk(start_step, tokens, samplers[0].get_bucket_indices(start_step, stop_step), token_counts)


class BatchPipeline:
    """Reads a group's batches in order, from `start_step` up to `stop_step`."""

    def __init__(
        self, samplers: Sequence[BatchSampler], start_step: int, stop_step: int, steps_per_chunk: int
    ) -> None:
        dataset = grain.MapDataset.range(start_step, stop_step, steps_per_chunk).map(
            lambda step: load_chunk(samplers, step, min(step + steps_per_chunk, stop_step))
        )
        self._chunks = iter(dataset.to_iter_dataset(_READ_OPTIONS))
        self._chunk: BatchChunk = next(self._chunks)
        self._next_step = start_step

    def read_chunk(self, max_stop_step: int) -> BatchChunk:
        """The next batches: at least one, and none from `max_stop_step` on."""
        if self._next_step == self._chunk.stop_step:
            self._chunk = next(self._chunks)
        chunk = self._chunk.select_steps(self._next_step, max_stop_step)
        self._next_step = chunk.stop_step
        return chunk
