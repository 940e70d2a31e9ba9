"""Sorting runs into groups, and running the groups concurrently on an executor's workers."""

import collections
import contextlib
import dataclasses
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ltd_jax.data.curriculum import create_curriculum
from ltd_jax.runtime import signals
from ltd_jax.runtime.devices import Device
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study.executors import Executor, Worker
from ltd_jax.study.group_runner import RunGroup
from ltd_jax.study.progress import ProgressDisplay, RunProgress
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.training.monitor import ProgressEvent

# Beyond this size a group gains no throughput, and saves and finishes later.
_MAX_GROUP_SIZE = 32
# A thread that dispatches to an accelerator needs the GIL at every step. Others hold it for 5 ms by default.
_ACCELERATOR_SWITCH_INTERVAL_SECONDS = 2e-4
_REFRESH_INTERVAL_SECONDS = 0.05


@dataclass
class LocalMonitor:
    """The `Monitor` in the process that schedules."""

    display: ProgressDisplay
    saved_work: SavedWork
    is_study_stopped: Callable[[], bool]
    is_aborted: bool = False

    def should_stop(self) -> bool:
        return self.is_aborted or signals.is_stop_requested() or self.is_study_stopped()

    def report_progress(self, event: ProgressEvent) -> None:
        self.display.record_event(event)
        for name in event.run_names:
            if event.saved_step is not None:
                self.saved_work.record_checkpoint(name, event.saved_step, event.has_unsaved_steps)
            if event.is_finished:
                self.saved_work.record_finished(name)


def execute_runs(
    executor: Executor,
    target_steps: Mapping[RunSpec, int],
    should_evaluate: bool,
    should_stop: Callable[[], bool],
    saved_work: SavedWork,
) -> bool:
    """Train each run to its target step. Returns False if `should_stop`, a signal or a host stopped it."""
    if not target_steps:
        return True
    workers = executor.create_workers(list(target_steps))
    groups = create_groups(target_steps, executor.device, len(workers), should_evaluate)
    workers = (workers * executor.groups_per_worker)[: len(groups)]
    run_progress = {
        run.directory.name: RunProgress(
            run.model_spec.name, target_step, step_cost=run.model.param_count * run.settings.train.batch_size
        )
        for run, target_step in target_steps.items()
    }
    display = ProgressDisplay(run_progress, len(workers))
    with contextlib.closing(display), _set_switch_interval(executor.device):
        return _run_groups(groups, workers, LocalMonitor(display, saved_work, should_stop))


def create_groups(
    target_steps: Mapping[RunSpec, int], device: Device, worker_count: int, should_evaluate: bool
) -> list[RunGroup]:
    """Group the runs that can share a compiled step, in groups small enough that every worker gets one."""
    partitions: dict[object, list[list[RunSpec]]] = collections.defaultdict(list)
    for run, target_step in target_steps.items():
        gains_from_vmap = device.platform != "cpu" and run.model_spec.is_traceable
        max_size = run.execution.group_size or (_MAX_GROUP_SIZE if gains_from_vmap else 1)
        config, train = (
            dataclasses.replace(run.get_static_config(device), has_dropout=False),
            run.settings.train,
        )
        run_lists = partitions[
            config, train.steps, train.validations, create_curriculum(run.settings), target_step
        ]
        if not run_lists or len(run_lists[-1]) == max_size:
            run_lists.append([])
        run_lists[-1].append(run)
    groups = [
        RunGroup(runs, target_steps[runs[0]], should_evaluate)
        for run_lists in partitions.values()
        for runs in run_lists
    ]
    while len(groups) < min(worker_count, len(target_steps)):
        groups.sort(key=lambda group: len(group.runs))
        groups += groups.pop().split_in_half()
    run_indices = {run: index for index, run in enumerate(target_steps)}
    return sorted(groups, key=lambda group: run_indices[group.runs[0]])


def _run_groups(groups: list[RunGroup], workers: list[Worker], monitor: LocalMonitor) -> bool:
    """Each worker has a thread, so that a notebook's KeyboardInterrupt never interrupts a save."""
    pending_groups: queue.SimpleQueue[RunGroup | None] = queue.SimpleQueue()
    for item in [*groups, *[None] * len(workers)]:
        pending_groups.put(item)
    threads: list[threading.Thread] = []
    results: list[bool | BaseException] = []  # One for each thread that has ended.

    def run_worker(worker: Worker) -> None:
        try:
            results.append(all(worker(group, monitor) for group in iter(pending_groups.get, None)))
        except BaseException as error:
            monitor.is_aborted = True
            results.append(error)

    def wait_for_workers() -> None:
        while len(results) < len(threads):
            time.sleep(_REFRESH_INTERVAL_SECONDS)
            monitor.display.refresh()

    errors: list[BaseException] = []
    try:
        for worker in workers:
            thread = threading.Thread(target=run_worker, args=(worker,), daemon=True)
            thread.start()
            threads.append(thread)
        wait_for_workers()
    except KeyboardInterrupt as interrupt:
        monitor.is_aborted = True
        errors.append(interrupt)
        wait_for_workers()
    if errors := errors + [result for result in results if isinstance(result, BaseException)]:
        # A failure, such as that of the last save, takes precedence over a request to stop.
        raise max(errors, key=lambda error: isinstance(error, Exception))
    return all(results)


@contextlib.contextmanager
def _set_switch_interval(device: Device) -> Iterator[None]:
    previous_seconds = sys.getswitchinterval()
    if device.platform != "cpu":
        sys.setswitchinterval(_ACCELERATOR_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(previous_seconds)
