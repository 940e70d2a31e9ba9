"""Running groups on Ray, which schedules and retries them. A retried group resumes from the workdir."""

import contextlib
import logging
import os
import socket
import sys
import types
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
from etils import epath

from ltd_jax import logs, user_code
from ltd_jax.errors import UserError
from ltd_jax.runtime import devices, files, signals
from ltd_jax.study.executors import Worker
from ltd_jax.study.group_runner import DeviceAllocation, RunGroup, run_group
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.training.monitor import Monitor, ProgressEvent

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Ray's crash handler would print a stack trace on SIGTERM, and reset our handler when it is removed.
os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
_MAX_RETRIES = 10
# A process keeps the accelerator that JAX first opened, so a worker that had one is not reused.
_TASK_OPTIONS: dict[str, Any] = {
    "CPU": {"num_cpus": 1},
    "GPU": {"num_gpus": 1, "max_calls": 1},
    "TPU": {"resources": {"TPU": 1}, "max_calls": 1},
}


@contextlib.contextmanager
def connect_cluster(address: str) -> Iterator["RayExecutor"]:
    """Start a cluster on this machine if `address` is "local", or join one."""
    if address == "local":
        # Otherwise Ray listens on every interface, and finds its address by asking the network.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError:
        raise UserError("--ray needs the package ray. Install ltd-jax with its ray extra.") from None
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            # On the main thread ray.init would replace the SIGTERM handler. The thread stays until the
            # shutdown, because Linux kills a local cluster when the thread that started it ends.
            thread = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(lambda: thread.submit(ray.shutdown).result())
            thread.submit(_initialize_ray, ray, address).result()
        try:
            yield RayExecutor(ray)
        except ray.exceptions.RayError as error:
            signals.raise_if_stop_requested()  # The signal may have ended the cluster too.
            raise UserError(
                f"Ray failed: {str(error).strip().splitlines()[-1]} Check the cluster, and run again."
            ) from None


def _initialize_ray(ray: Any, address: str) -> None:
    try:
        if address != "local":
            ray.init(address, logging_level=logging.ERROR)
            return
        # Ray's API server probes for a cloud even with usage reports and the dashboard off, and cannot be
        # disabled. Nothing here uses it, and Ray runs without it if its port is in use.
        with socket.create_server(("127.0.0.1", 0)) as reserved_socket:
            ray.init(
                address,
                include_dashboard=False,
                dashboard_host="127.0.0.1",
                dashboard_port=reserved_socket.getsockname()[1],
                logging_level=logging.CRITICAL,
                _node_ip_address="127.0.0.1",
            )
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not join Ray at {address}: {error} Give its head's HOST:PORT, or local."
        ) from None


class RayExecutor:
    groups_per_worker = 1

    def __init__(self, ray: Any) -> None:
        self._ray, resources = ray, ray.cluster_resources()
        resource = next((resource for resource in ("TPU", "GPU") if resources.get(resource)), "CPU")
        self._worker_count = max(1, int(resources.get(resource, 0)))
        self._task_options = _TASK_OPTIONS[resource]
        self.description = f"Ray, {self._worker_count} x {resource}"
        self.device = ray.get(ray.remote(**self._task_options | {"max_calls": 1})(_describe_device).remote())

    def create_workers(self, runs: Sequence[RunSpec]) -> list[Worker]:
        # Workers need not have a user's files: their code is pickled with each group.
        for module in filter(user_code.is_user_module, list(sys.modules.values())):
            if module.__name__ != "__main__" and module.__name__ in sys.modules:
                self._ray.cloudpickle.register_pickle_by_value(module)
        return [self._submit_group] * self._worker_count

    def is_path_shared(self, path: epath.Path) -> bool:
        check_path = self._ray.remote(num_cpus=0)(_has_path)
        results = [
            check_path.options(scheduling_strategy=self._pin_to_node(node["NodeID"], False)).remote(str(path))
            for node in self._ray.nodes()
            if node["Alive"]
        ]
        return all(self._ray.get(results))

    def _pin_to_node(self, node_id: str, is_soft: bool) -> Any:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, is_soft)

    def _submit_group(self, group: RunGroup, monitor: Monitor) -> bool:
        """Run `group` as a Ray task, and relay between it and `monitor` until it ends."""
        if monitor.should_stop():
            return False
        ray: Any = self._ray
        driver_node = self._pin_to_node(ray.get_runtime_context().get_node_id(), True)
        actor: Any = ray.remote(num_cpus=0, scheduling_strategy=driver_node)(_MonitorActor).remote()
        remote_function = ray.remote(max_retries=_MAX_RETRIES, **self._task_options)(_run_remote_group)
        task, is_done = remote_function.remote(group, _RemoteMonitor(actor)), False
        with signals.delay_exit():
            while not is_done:
                is_done = bool(ray.wait([task], timeout=0.5)[0])
                for event in ray.get(actor.drain_events.remote(monitor.should_stop())):
                    monitor.report_progress(event)
        try:
            return ray.get(task)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.WorkerCrashedError:
            raise UserError(
                f"Workers died {_MAX_RETRIES + 1} times on {group.runs[0].directory.name}. "
                "Ray's logs say why; the same command resumes."
            ) from None


class _MonitorActor:
    """Buffers a worker's events for the driver, and the driver's stop request for the worker."""

    def __init__(self) -> None:
        self._events: list[ProgressEvent] = []
        self._should_stop = False

    def should_stop(self) -> bool:
        return self._should_stop

    def report_progress(self, event: ProgressEvent) -> None:
        self._events.append(event)

    def drain_events(self, should_stop: bool) -> list[ProgressEvent]:
        events, self._events, self._should_stop = self._events, [], should_stop
        return events


@dataclass
class _RemoteMonitor:
    """The `Monitor` in a worker."""

    actor: Any

    def should_stop(self) -> bool:
        import ray

        return ray.get(self.actor.should_stop.remote())

    def report_progress(self, event: ProgressEvent) -> None:
        import ray

        # Blocking ensures that the driver has received every save event by the time that the task ends.
        ray.get(self.actor.report_progress.remote(event))


def _run_remote_group(group: RunGroup, monitor: Monitor) -> bool:
    logs.configure_logging()
    devices.configure_jax()
    return run_group(group, DeviceAllocation(jax.local_devices()[:1]), monitor)


def _has_path(path: str) -> bool:
    return files.resolve_path(path).exists()


def _describe_device() -> devices.Device:
    """The attributes of a worker's device that the driver needs, since it opens no accelerator itself."""
    device = jax.local_devices()[0]
    return types.SimpleNamespace(
        platform=device.platform, compute_capability=getattr(device, "compute_capability", "")
    )
