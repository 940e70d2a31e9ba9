"""Running groups on this process's devices, or with `--distributed` on those of every process."""

from collections.abc import Sequence

import jax
from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import devices
from ltd_jax.study.executors import Worker
from ltd_jax.study.group_runner import DeviceAllocation, run_group
from ltd_jax.study.run_spec import RunSpec

# While one group compiles, validates or saves, the others keep the GPU busy.
_GROUPS_PER_GPU = 3


class LocalExecutor:
    """A single run, or a distributed study, shards each batch. Otherwise each device or core takes groups."""

    def __init__(self, is_single_run: bool) -> None:
        self.device = jax.local_devices()[0]
        self._is_data_parallel = is_single_run or jax.process_count() > 1
        self._is_single_cpu = jax.device_count() == 1 and self.device.platform == "cpu"
        is_sharing_gpu = self.device.platform == "gpu" and not self._is_data_parallel
        self.groups_per_worker = _GROUPS_PER_GPU if is_sharing_gpu else 1
        self.description = self._describe_devices()

    def create_workers(self, runs: Sequence[RunSpec]) -> list[Worker]:
        if self._is_data_parallel:
            return [
                lambda group, monitor: run_group(
                    group, DeviceAllocation(_select_batch_devices(group.runs[0])), monitor
                )
            ]
        worker_devices = (
            [self.device] * devices.get_core_count() if self._is_single_cpu else jax.local_devices()
        )
        worker_count = min(len(worker_devices), len(runs)) if self.device.platform == "cpu" else 1
        return [_create_worker(DeviceAllocation([device], worker_count)) for device in worker_devices]

    def is_path_shared(self, path: epath.Path) -> bool:
        return path.exists()

    def _describe_devices(self) -> str:
        if self._is_single_cpu:
            return f"CPU, {devices.get_core_count()} core{'s' * (devices.get_core_count() > 1)}"
        description = f"{jax.device_count()} x {self.device.device_kind}"
        return f"{description} in {jax.process_count()} processes" if jax.process_count() > 1 else description


def _create_worker(allocation: DeviceAllocation) -> Worker:
    return lambda group, monitor: run_group(group, allocation, monitor)


def _select_batch_devices(run: RunSpec) -> list[devices.Device]:
    """The largest set of devices whose count divides the batch size."""
    batch_size, device_count = run.settings.train.batch_size, jax.device_count()
    if jax.process_count() == 1 and not run.model_spec.is_traceable:
        return jax.local_devices()[:1]  # One interpreter would launch the kernels of every shard.
    if jax.process_count() > 1 and batch_size % device_count:
        raise UserError(
            f"train.batch_size is {batch_size}. Make it a multiple of the {device_count} devices."
        )
    # pmap needs each host's devices to be adjacent, which on a TPU pod they are not in jax.devices().
    ordered_devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return ordered_devices[: max(count for count in range(1, device_count + 1) if batch_size % count == 0)]
