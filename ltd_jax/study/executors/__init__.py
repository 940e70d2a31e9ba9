"""Where groups run: on this machine's devices (`local`), or on a Ray cluster (`ray`)."""

from collections.abc import Callable, Sequence
from typing import Protocol

from etils import epath

from ltd_jax.runtime.devices import Device
from ltd_jax.study.group_runner import RunGroup
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.training.monitor import Monitor

# `run_group`, bound to some devices.
Worker = Callable[[RunGroup, Monitor], bool]


class Executor(Protocol):
    description: str
    device: Device  # Representative of those that groups will train on.
    groups_per_worker: int  # Concurrently.

    def create_workers(self, runs: Sequence[RunSpec]) -> list[Worker]: ...

    def is_path_shared(self, path: epath.Path) -> bool:
        """Whether `path` exists for every worker."""
