"""Processing dispatched chunks on a second thread, so that the device never waits for the host."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from jaxtyping import Array, Float

from ltd_jax.training.train_state import TrainState


@dataclass(frozen=True)
class PendingChunk:
    """Steps that were dispatched to the device, and what is due after them."""

    start_step: int
    stop_step: int
    token_counts: list[int]  # Per run.
    losses: Float[Array, "devices max_chunk_steps runs"]
    snapshot: TrainState | None  # A copy of the state at `stop_step`, if it is to be validated or saved.
    should_validate: bool
    should_save: bool
    is_last: bool


class AsyncChunkProcessor:
    """Calls `process_chunk` on each chunk in order. After a failure it skips the rest, and raises that."""

    def __init__(self, process_chunk: Callable[[PendingChunk], None]) -> None:
        self._process_chunk, self._thread = process_chunk, ThreadPoolExecutor(1)
        self._last_future = self._last_snapshot_future = Future[None]()
        self._last_future.set_result(None)

    def submit_chunk(self, chunk: PendingChunk) -> None:
        """Blocks while an earlier snapshot is unprocessed, so at most `MAX_SNAPSHOT_COUNT` exist."""
        if self._last_future.done():
            self._last_future.result()
        self._last_future = self._thread.submit(self._process_after, self._last_future, chunk)
        if chunk.snapshot is not None:
            previous_future, self._last_snapshot_future = self._last_snapshot_future, self._last_future
            previous_future.result()

    def wait_until_idle(self) -> None:
        self._last_future.result()

    def _process_after(self, previous_future: Future[None], chunk: PendingChunk) -> None:
        previous_future.result()
        self._process_chunk(chunk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if error_type is None:
            self.wait_until_idle()
