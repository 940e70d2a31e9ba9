"""Several processes training together. With one process, every function here is a pass-through.

Every collective has the same shape and includes a status. A process that fails or stops sends its status
once, and the others receive it in whichever collective they reach next.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ltd_jax.errors import TerminationRequested, UserError
from ltd_jax.runtime import devices, signals

_RUNNING, _STOPPED, _FAILED = range(3)
_MAX_VALUE_COUNT = 4


class _PeerFailedError(UserError):
    pass


class _PeerTerminationRequested(TerminationRequested):
    pass


@contextlib.contextmanager
def connect_processes(address: str, process_count: int | None, process_id: int | None) -> Iterator[None]:
    """Join the other hosts at `address` or, if that is "auto", as a TPU pod or Slurm describes them."""
    if address != "auto" and (
        process_count is None or process_id is None or not 0 <= process_id < process_count
    ):
        raise UserError("--distributed=HOST:PORT needs --processes=N and a --process-id from 0 to N - 1.")
    devices.disable_gpu_preallocation()  # The first collective starts the backend.
    # JAX's preemption service replaces the SIGTERM handler. Older versions cannot disable it.
    if "jax_enable_preemption_service" in jax.config.values:
        jax.config.update("jax_enable_preemption_service", False)
    try:
        if address == "auto":
            jax.distributed.initialize()
        else:
            jax.distributed.initialize(
                address,
                process_count,
                process_id,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
    except ValueError as error:
        raise UserError(
            f"Could not join the other hosts ({error}). Outside a TPU pod or Slurm, "
            "give --distributed=HOST:PORT --processes=N --process-id=I."
        ) from None
    # JAX aborts every process when one exits alone, so no timeout may end this one while the primary saves.
    with signals.handle_signals(), signals.delay_exit(math.inf):
        all_reduce_max()  # Opening the connections has a short timeout, so do it while hosts are in sync.
        try:
            yield
        except (UserError, OSError, TerminationRequested):
            jax.distributed.shutdown()
            raise
        # This is also a barrier: the coordinator, which need not be the primary process, must exit last.
        jax.distributed.shutdown()


def is_primary_process() -> bool:
    """Whether this process writes the workdir."""
    return jax.process_index() == 0


def all_reduce_max(*values: int) -> list[int]:
    """The maximum of each value over all processes. Every process must call this at the same point."""
    status, *maxima = _exchange_values([_RUNNING, *values])
    if status == _FAILED:
        raise _PeerFailedError("Another host stopped the study. Its log names the cause.")
    if status == _STOPPED:
        raise _PeerTerminationRequested
    return maxima


@contextlib.contextmanager
def synchronize_processes() -> Iterator[None]:
    """A barrier at the end of the block."""
    yield
    all_reduce_max()


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """A barrier at the end of the block. If one process fails or stops in it, all do. Do not nest this."""
    try:
        yield
    except (_PeerFailedError, _PeerTerminationRequested):
        raise
    except (UserError, OSError, TerminationRequested) as error:
        _exchange_values([_STOPPED if isinstance(error, TerminationRequested) else _FAILED])
        raise
    all_reduce_max()


def _exchange_values(values: Sequence[int]) -> list[int]:
    # Counting processes would initialize JAX's backend, which a Ray driver must not do by accident.
    if not jax.distributed.is_initialized():
        return list(values)
    from jax.experimental import multihost_utils

    padded = np.pad(np.array(values, np.int32), (0, 1 + _MAX_VALUE_COUNT - len(values)))
    gathered = multihost_utils.process_allgather(padded).reshape(-1, len(padded))
    return gathered.max(axis=0)[: len(values)].tolist()
