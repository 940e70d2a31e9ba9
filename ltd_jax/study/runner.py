"""A whole study: plan and check its runs, lock the workdir, train what is missing, and report."""

import contextlib
import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
from etils import epath

from ltd_jax.config.parsing import StudyConfig
from ltd_jax.config.schema import SearchSettings
from ltd_jax.errors import UserError
from ltd_jax.report.results import Results
from ltd_jax.runtime import devices, distributed, files, signals
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study import planning, registration, rescoring, scheduler
from ltd_jax.study.executors import Executor
from ltd_jax.study.executors.local import LocalExecutor
from ltd_jax.study.reporting import write_reports
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.training import checkpointing
from ltd_jax.version import VERSION
from ltd_jax.workdir import access, layout
from ltd_jax.workdir.lock import WorkdirLock

if TYPE_CHECKING:
    from ltd_jax.study.search import Search

logger = logging.getLogger(__name__)


class StudyRunner:
    """Executes one study, once. See `api.run_study` for the arguments."""

    _executor: Executor
    _lock: WorkdirLock | None  # None except on the primary process.

    def __init__(
        self, config: StudyConfig, workdir: epath.PathLike, ray: str | None, saved_work: SavedWork
    ) -> None:
        self._config, self._workdir = config, files.resolve_path(workdir)
        self._ray_address, self._saved_work = ray, saved_work
        minutes = min(filter(None, [config.execution.minutes, config.search.minutes]), default=math.inf)
        self._deadline = time.monotonic() + 60 * minutes

    def run(self) -> Results:
        with distributed.synchronize_errors(), contextlib.ExitStack() as stack:
            devices.configure_jax()
            runs = planning.plan_runs(self._config, self._workdir)
            search = self._create_search()
            signals.raise_if_stop_requested()
            self._executor = stack.enter_context(self._open_executor(len(runs) == 1 and not search))
            if not distributed.is_primary_process():
                self._saved_work.note = "The log of process 0, which writes the workdir, says what is saved."
            self._log_study_plan(runs)
            _check_runs(runs)
            with distributed.synchronize_processes():
                is_primary = distributed.is_primary_process()
                self._lock = stack.enter_context(access.open_workdir(self._workdir)) if is_primary else None
            self._check_workdir_is_shared()

            if search:
                is_complete = self._run_search(search)
            else:
                _register_runs(runs)
                is_complete = self._complete_runs(runs)
            if not self._lock:
                return Results([], self._workdir, is_complete)
            return write_reports(self._workdir, is_complete=is_complete)

    def _complete_runs(self, runs: Sequence[RunSpec]) -> bool:
        """Train and evaluate those of `runs` that are pending. Returns False if stopped."""
        with distributed.synchronize_processes():
            if self._lock:
                rescoring.update_stored_runs(runs, self._saved_work)
        with distributed.synchronize_processes():
            pending_runs = itertools.compress(runs, files.map_parallel(_is_pending, runs))
        return self._execute_runs(
            {run: run.settings.train.steps for run in pending_runs}, should_evaluate=True
        )

    def _execute_runs(self, target_steps: Mapping[RunSpec, int], should_evaluate: bool = False) -> bool:
        with distributed.synchronize_processes():
            if self._lock and target_steps:
                layout.upgrade_format(self._workdir)
            is_complete = scheduler.execute_runs(
                self._executor, target_steps, should_evaluate, self._should_stop, self._saved_work
            )
            if self._lock:
                self._lock.raise_if_lost()
            signals.raise_if_stop_requested()
        return is_complete

    def _should_stop(self) -> bool:
        return time.monotonic() > self._deadline or bool(self._lock and self._lock.is_lost)

    def _create_search(self) -> "Search | None":
        if self._config.search.is_enabled:
            from ltd_jax.study.search import Search

            # Tuned settings must not enter a search: their file may be the one that it writes.
            untuned_config = dataclasses.replace(self._config, tuned=None)
            return Search(self._config, planning.plan_runs(untuned_config, self._workdir))
        defaults = SearchSettings().to_flat_dict()
        for key, value in self._config.search.to_flat_dict().items():
            if value != defaults[key]:
                raise UserError(
                    f"{key} is set, but this is not a search. Set search.trials or search.minutes too."
                )
        return None

    def _run_search(self, search: "Search") -> bool:
        while runs := search.propose_round():
            _check_runs(runs)
            _register_runs(runs)
            if not search.train_round(self._execute_runs):
                break
        if not search.is_complete:
            return False
        logger.info(
            "The search is over. Use its result with --config.tuned=%s", self._workdir / layout.TUNED_FILE
        )
        self._deadline = math.inf  # The time limit is the search's budget, and excludes this evaluation.
        # The test set is used only now, for the report. Nothing that chooses a trial reads outcomes.
        return self._complete_runs(search.finished_runs)

    def _open_executor(self, is_single_run: bool) -> contextlib.AbstractContextManager[Executor]:
        if not self._ray_address:
            return contextlib.nullcontext(LocalExecutor(is_single_run))
        if jax.distributed.is_initialized():  # Counting processes would start threads before Ray forks.
            raise UserError("--ray and --distributed are two ways to use several machines. Choose one.")
        from ltd_jax.study.executors.ray import connect_cluster

        return connect_cluster(self._ray_address)

    def _check_workdir_is_shared(self) -> None:
        with distributed.synchronize_processes():
            if self._lock:
                is_shared = self._executor.is_path_shared(self._lock.path)
            else:
                is_shared = bool(WorkdirLock(self._workdir).list_other_locks())
            if not is_shared:
                raise UserError(
                    f"Not every machine sees {self._workdir}. Use a gs:// path or a shared file system."
                )

    def _log_study_plan(self, runs: Sequence[RunSpec]) -> None:
        finished_count = sum(files.map_parallel(layout.is_finished, [run.directory for run in runs]))
        count = f"{len(runs)} ({finished_count} finished)" if finished_count else str(len(runs))
        precisions = _join_unique(run.get_precision(self._executor.device) for run in runs)
        labels = _join_unique(layout.format_label(run.model_spec.name, run.variant) for run in runs)
        tasks, seeds = _join_unique(run.task.name for run in runs), _join_unique(self._config.seeds)
        logger.info("Device:    %s\nPrecision: %s", self._executor.description, precisions)
        logger.info(
            "Runs:      %s: %s on %s", "a search" if self._config.search.is_enabled else count, labels, tasks
        )
        logger.info("Seeds:     %s\nWorkdir:   %s", seeds, self._workdir)
        if earlier_versions := _join_unique(run.version for run in runs if run.version != VERSION):
            logger.info(
                "Settings:  those that ltd-jax %s stored here, where you gave none. "
                "A new workdir gets today's.",
                earlier_versions,
            )


def _join_unique(values: Iterable[Any]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))


def _check_runs(runs: Sequence[RunSpec]) -> None:
    for run in runs:
        signals.raise_if_stop_requested()
        run.check_components()


def _register_runs(runs: Sequence[RunSpec]) -> None:
    with distributed.synchronize_processes():
        if distributed.is_primary_process():
            registration.register_runs(runs)


def _is_pending(run: RunSpec) -> bool:
    """Whether `run` is unfinished, or lacks a file that its checkpoint can rebuild."""
    file_names = {path.name for path in files.list_children(run.directory)}
    if layout.OUTCOMES_FILE not in file_names:
        return True
    if {layout.WEIGHTS_FILE, layout.SUMMARY_FILE} <= file_names:
        return False
    if checkpointing.has_checkpoint(run.directory / layout.CHECKPOINTS_DIRECTORY):
        return True
    if layout.SUMMARY_FILE not in file_names:
        raise UserError(
            f"{run.directory} has no {layout.SUMMARY_FILE}, and no checkpoint to rebuild it from. "
            "Restore it from a copy, or delete the run's directory to train it again."
        )
    return False  # Results that were copied without their weights stay finished.
