"""Taking one group of runs from their stored checkpoints to their outcomes."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ltd_jax.errors import UserError
from ltd_jax.evaluation.evaluator import Evaluator, get_shared_evaluator
from ltd_jax.runtime import devices, distributed, files, signals
from ltd_jax.study import run_writer
from ltd_jax.study.memory import MemoryBudget
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.training import checkpointing, early_stopping
from ltd_jax.training.compilation import CompiledTrainStep, get_compiled_train_step
from ltd_jax.training.monitor import Monitor, ProgressEvent
from ltd_jax.training.optimizer import create_train_state
from ltd_jax.training.run_context import RunContext
from ltd_jax.training.train_state import Checkpoint
from ltd_jax.training.trainer import Trainer
from ltd_jax.workdir import layout, resources

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunGroup:
    """Runs that share one compiled step."""

    runs: Sequence[RunSpec]
    target_step: int  # A search pauses its trials before their last step.
    should_evaluate: bool  # A search does not use the test set.

    def split_in_half(self) -> list["RunGroup"]:
        middle = len(self.runs) // 2
        return [dataclasses.replace(self, runs=runs) for runs in (self.runs[:middle], self.runs[middle:])]


@dataclass(frozen=True)
class DeviceAllocation:
    """The devices that a group trains on."""

    devices: Sequence[devices.Device]
    worker_count: int = 1  # Of the workers that share their memory, each of which may use an equal part.
    memory_budget: MemoryBudget = dataclasses.field(default_factory=MemoryBudget)


def run_group(group: RunGroup, allocation: DeviceAllocation, monitor: Monitor) -> bool:
    """Train `group` to `group.target_step` and evaluate it. Returns False if `monitor` requested a stop.

    A group that does not fit in memory is split. A single run that does not fit raises a UserError.
    """
    try:
        with devices.unwrap_callback_errors():
            return _train_and_evaluate(group, allocation, monitor)
    except Exception as error:
        if not devices.is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
    # Outside the handler, whose traceback would keep the device's buffers alive.
    run = group.runs[0]
    if len(group.runs) > 1:
        message = "%d runs of %s do not fit in memory. Halving the group."
        logger.warning(message, len(group.runs), run.model_spec.name)
        return all(run_group(half, allocation, monitor) for half in group.split_in_half())
    if run.kind != "trial" or group.should_evaluate:  # A trial that is being evaluated has a summary to keep.
        raise UserError(
            f"The run {run.directory.name} does not fit in memory ({cause}). "
            "Lower train.batch_size, model.width or model.layers."
        )
    logger.warning("The trial %s does not fit in memory.", run.directory.name)
    if distributed.is_primary_process():
        run_writer.write_summary(run, "out_of_memory", allocation.devices)
    return True


def _train_and_evaluate(group: RunGroup, allocation: DeviceAllocation, monitor: Monitor) -> bool:
    if _should_any_host_stop(monitor):
        return False
    checkpoints = _restore_checkpoints(group.runs)
    for run, checkpoint in checkpoints.items():
        monitor.report_progress(ProgressEvent((run.directory.name,), saved_step=_get_step(checkpoint)))
    evaluator = get_shared_evaluator(group.runs[0].model, devices.get_first_local_device(allocation.devices))
    while True:
        for run, checkpoint in list(checkpoints.items()):
            if checkpoint and not _needs_training(run, checkpoint, group.target_step):
                del checkpoints[run]
                _finalize_run(run, checkpoint, group, evaluator, allocation, monitor)
        if not checkpoints:
            return True
        if _should_any_host_stop(monitor):
            return False
        # A kill between two saves leaves runs at different steps. The earliest train up to the next first.
        start_step, target_step, *_ = sorted({*map(_get_step, checkpoints.values()), group.target_step})
        runs = [run for run, checkpoint in checkpoints.items() if _get_step(checkpoint) == start_step]
        with ThreadPoolExecutor(1) as background:
            if not start_step:  # The initializer compiles meanwhile.
                background.submit(runs[0].model.init_flat_params, runs[0].settings.seed)
            train_step, memory_reservation = _compile_train_step(runs, allocation)
        contexts = [_create_run_context(run, checkpoints[run]) for run in runs]
        checkpoints |= {run: context.checkpoint for run, context in zip(runs, contexts, strict=True)}
        if start_step:
            names = ", ".join(run.directory.name for run in runs)
            logger.info("Resuming %s at step %s.", names, f"{start_step:,}")
        with memory_reservation, signals.delay_exit():
            if _should_any_host_stop(monitor):
                return False
            trainer = Trainer(train_step, contexts, evaluator, monitor, runs[0].execution.checkpoint_every)
            trainer.train(target_step)
            if distributed.is_primary_process():
                _write_throughputs(runs, trainer.get_throughputs())


def _write_throughputs(runs: Sequence[RunSpec], throughputs: Sequence[float | None]) -> None:
    def write_throughput(item: tuple[RunSpec, float | None]) -> None:
        run, tokens_per_second = item
        measurements = {"tokens_per_second": tokens_per_second, "group_size": len(runs)}
        resources.write_resources(run.directory, run.get_resources().model_copy(update=measurements))

    files.map_parallel(write_throughput, zip(runs, throughputs, strict=True))


def _should_any_host_stop(monitor: Monitor) -> bool:
    return bool(distributed.all_reduce_max(monitor.should_stop())[0])


def _get_step(checkpoint: Checkpoint | None) -> int:
    return checkpoint.step if checkpoint else 0


def _needs_training(run: RunSpec, checkpoint: Checkpoint, target_step: int) -> bool:
    final_step = early_stopping.get_final_step(run.settings.train, checkpoint.decay_start_step)
    return not checkpoint.has_diverged and checkpoint.step < min(target_step, final_step)


def _restore_checkpoints(runs: Sequence[RunSpec]) -> dict[RunSpec, Checkpoint | None]:
    is_primary = distributed.is_primary_process()
    restore = functools.partial(checkpointing.restore_checkpoint, quarantine_corrupt=is_primary)
    directories = [run.directory / layout.CHECKPOINTS_DIRECTORY for run in runs]
    # The primary process reads first, because it renames corrupt checkpoints.
    with distributed.synchronize_processes():
        checkpoints = files.map_parallel(restore, directories) if is_primary else None
    checkpoints = checkpoints or files.map_parallel(restore, directories)
    for run, step in zip(runs, map(_get_step, checkpoints), strict=True):
        if distributed.all_reduce_max(step, -step) != [step, -step]:
            raise UserError(
                f"The hosts see different checkpoints in {run.directory}. "
                "Run the command again once the file system shows every host the same files."
            )
    return dict(zip(runs, checkpoints, strict=True))


def _compile_train_step(
    runs: Sequence[RunSpec], allocation: DeviceAllocation
) -> tuple[CompiledTrainStep, AbstractContextManager[None]]:
    """The compiled step, and a context that reserves its memory.

    Raises OutOfMemoryError beforehand if it does not fit: on a CPU, running out would kill the process.
    """
    config = runs[0].get_static_config(allocation.devices[0])
    config = dataclasses.replace(config, has_dropout=any(run.has_dropout for run in runs))
    train_step = get_compiled_train_step(config, len(runs), allocation.devices)
    capacity_bytes = devices.get_memory_limit(devices.get_first_local_device(allocation.devices))
    available_bytes, required_bytes = capacity_bytes // allocation.worker_count, train_step.compile()
    if distributed.all_reduce_max(required_bytes > available_bytes)[0]:
        raise devices.OutOfMemoryError(
            f"it needs {required_bytes / 1e9:.1f} GB and may use {available_bytes / 1e9:.1f} GB"
        )
    return train_step, allocation.memory_budget.reserve_bytes(required_bytes, capacity_bytes)


def _create_run_context(run: RunSpec, checkpoint: Checkpoint | None) -> RunContext:
    if checkpoint is None:
        flat_params = run.model.init_flat_params(run.settings.seed)
        state = create_train_state(run.settings.train.optimizer, run.model, flat_params)
        checkpoint = Checkpoint(state, best_params=flat_params)
    return RunContext(run.directory, run.settings, run.data, checkpoint)


def _finalize_run(
    run: RunSpec,
    checkpoint: Checkpoint,
    group: RunGroup,
    evaluator: Evaluator,
    allocation: DeviceAllocation,
    monitor: Monitor,
) -> None:
    is_evaluated = False
    if distributed.is_primary_process():
        signals.raise_if_stop_requested()
        if not (run.directory / layout.RESOURCES_FILE).exists():  # A kill followed the last checkpoint.
            resources.write_resources(run.directory, run.get_resources())
        # A trial with outcomes is here because its summary is missing, and that contains test results.
        is_evaluated = group.should_evaluate or layout.is_finished(run.directory)
        run_writer.finalize_run(run, checkpoint, evaluator if is_evaluated else None, allocation.devices)
    monitor.report_progress(
        ProgressEvent((run.directory.name,), step=group.target_step, is_finished=is_evaluated)
    )
