"""Loading the trained runs of a workdir, and processing them concurrently with progress."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.evaluation import trained_model
from ltd_jax.evaluation.trained_model import TrainedModel
from ltd_jax.models.registry import ModelSpec, load_model_spec
from ltd_jax.runtime import devices, signals
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study.selection import resolve_components
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.user_tasks import get_task
from ltd_jax.workdir import access, layout, run_configs

logger = logging.getLogger(__name__)


def load_trained_runs(path: epath.Path, model: Any, task: Any) -> list[TrainedModel]:
    """Load the run `path`, or every trained run of the workdir `path`, each with its task.

    `model` and `task` list any user's code that the runs need. In a workdir, a run that cannot be loaded is
    skipped with a warning.

    Raises:
        UserError: no run can be loaded.
    """
    run_directories = run_configs.list_verified_run_directories(path)
    if len(run_directories) <= 1:
        return [_require_task(trained_model.load(path, model, task))]
    model_specs = [] if model is None else resolve_components(model, "model", load_model_spec)
    tasks = [] if task is None else resolve_components(task, "task", get_task)
    runs, errors = [], {}
    for run_directory in filter(layout.is_finished, run_directories):
        signals.raise_if_stop_requested()
        config = run_configs.read_config(run_directory)
        try:
            run = trained_model.load(
                run_directory, _find_code(model_specs, config.model), _find_code(tasks, config.task)
            )
            runs.append(_require_task(run))
        except UserError as error:
            errors[run_directory.name] = str(error).replace(str(run_directory), "RUN")
    names_by_error: dict[str, list[str]] = {}
    for name, error_text in errors.items():
        names_by_error.setdefault(error_text, []).append(name)
    messages = [
        f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {error_text}"
        for error_text, names in names_by_error.items()
    ]
    if not runs:
        raise UserError(f"{path} has no trained run that can be loaded. {' '.join(messages[:1])}".strip())
    for message in messages:
        logger.warning("Skipping %s", message)
    return runs


@contextlib.contextmanager
def open_enclosing_workdir(run_directory: epath.Path) -> Iterator[epath.Path | None]:
    """Lock and yield the workdir of `run_directory`, or None for a run that was copied out of its workdir."""
    workdir = run_directory.parent.parent
    if not (workdir / layout.MARKER_FILE).exists():
        yield None
        return
    with access.open_workdir(workdir):
        yield workdir


def map_runs[Run](
    function: Callable[[Run], None], runs: Mapping[str, Run], verb: str, saved_work: SavedWork
) -> None:
    """Call `function`, which saves its result, on each of the named `runs`. `verb` is for the log."""
    pool = ThreadPoolExecutor(devices.get_core_count())
    try:
        names = {pool.submit(function, run): name for name, run in runs.items()}
        for count, future in enumerate(as_completed(names), 1):
            future.result()
            saved_work.record_finished(names[future])
            logger.info("%s %d of %d: %s", verb, count, len(runs), names[future])
    finally:
        pool.shutdown(cancel_futures=True)


def _find_code[Component: (Task, ModelSpec)](
    components: list[Component], stored_name: str
) -> Component | None:
    """A notebook stores an edited `Gru` as `Gru_v2`."""
    names = stored_name, re.sub(r"_v\d+$", "", stored_name)
    return next((component for name in names for component in components if component.name == name), None)


def _require_task(run: TrainedModel) -> TrainedModel:
    if run.task is None:
        raise UserError(f"This run's task is your own. Specify its source: --task=FILE.py:{run.task_name}")
    return run
