"""Every operation that the command line and Python callers perform.

Each imports its implementation when called, so that a command loads only the libraries that it needs.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ltd_jax import logs
from ltd_jax.errors import UserError
from ltd_jax.runtime.saved_work import SavedWork

if TYPE_CHECKING:
    import pandas as pd
    from etils import epath
    from ml_collections import ConfigDict

    from ltd_jax.config.parsing import StudyConfig
    from ltd_jax.data.grid_cells import GridSpec
    from ltd_jax.evaluation.text_models import TextOptions
    from ltd_jax.evaluation.trained_model import TrainedModel
    from ltd_jax.report.results import Results

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
CapOverrides = tuple[int | None, int | None, int | None]  # For the gap, the padding and the length.


def run(config: "ConfigDict | str", workdir: PathLike, ray: str | None = None) -> "Results":
    """Train, evaluate and report the runs that `config` describes. A second call does only what is missing.

    Args:
        config: a config, or a name that `get_config` accepts.
        workdir: a local directory or a gs:// path.
        ray: the address of a Ray cluster to train on, or "local" to start one.

    Returns:
        Every finished run in `workdir`. `is_complete` is False if a time limit stopped the study.

    Raises:
        UserError: the config, a task or a model is invalid, or `workdir` holds another experiment.
    """
    from ltd_jax.config import loading, parsing

    logs.configure_logging()
    study_config = parsing.parse_config(loading.get_config(config) if isinstance(config, str) else config)
    saved_work = SavedWork()
    try:
        results = run_study(study_config, workdir, ray, saved_work)
    except (KeyboardInterrupt, OSError):
        logger.warning(saved_work.format_stop_message())
        raise
    if not results.is_complete:
        logger.warning(saved_work.format_stop_message())
    return results


def run_study(
    config: "StudyConfig",
    workdir: PathLike,
    ray: str | None,
    saved_work: SavedWork,
    coordinator: tuple[str, int | None, int | None] | None = None,
) -> "Results":
    """`run` for a parsed config, recording each save in `saved_work`.

    For a distributed study, `coordinator` is its address, the process count and this process's index. The
    results are then empty on all but the primary process.
    """
    from ltd_jax.runtime import distributed
    from ltd_jax.study.runner import StudyRunner

    if ray:
        restrict_driver_to_cpu()
    with distributed.connect_processes(*coordinator) if coordinator else contextlib.nullcontext():
        return StudyRunner(config, workdir, ray, saved_work).run()


def restrict_driver_to_cpu() -> None:
    """Leave this node's accelerators to its Ray workers. Call before JAX's first computation."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # Workers would inherit an environment variable.


def load(run: PathLike, model: Any = None, task: Any = None) -> "TrainedModel":
    """Load a trained run, whose `complete` method then answers prompts.

    Args:
        run: a run's directory, or a workdir with one run.
        model: the class, or "FILE.py:CLASS", if the model is not built in.
        task: the function, or "FILE.py:FUNCTION", if the task is not built in.

    Raises:
        UserError: the run is unfinished, or `model` or `task` is not the one that it was trained with.
    """
    from ltd_jax.evaluation import trained_model

    return trained_model.load(run, model, task)


def evaluate(
    run: PathLike,
    gaps: Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    paddings: Sequence[int] | None = None,
    count: int = 100,
    model: Any = None,
    task: Any = None,
) -> "pd.DataFrame":
    """Evaluate trained runs on a grid, and add the cells to their report.

    Args:
        run: a run's directory, or a workdir for every run in it.
        gaps, lengths, paddings: the grid's axes. An axis that is None gets default values.
        count: the number of examples in each cell.
        model, task: as for `load`. For a workdir, each may list several.

    Returns:
        A row per cell, with its accuracy and that of its control, in percent. If there are several runs, the
        first column names the run.
    """
    logs.configure_logging()
    return evaluate_runs(run, gaps, lengths, paddings, count, model, task, SavedWork())


def evaluate_runs(
    path: PathLike,
    gaps: Sequence[int] | None,
    lengths: Sequence[int] | None,
    paddings: Sequence[int] | None,
    count: int,
    model: Any,
    task: Any,
    saved_work: SavedWork,
) -> "pd.DataFrame":
    """`evaluate`, recording each save in `saved_work`."""
    from ltd_jax.study.grid_runner import run_grids

    return run_grids(path, gaps, lengths, paddings, count, model, task, saved_work)


def diagnose(
    subject: PathLike | Callable[[list[str]], Sequence[str]],
    *,
    model: Any = None,
    task: Any = None,
    config: "ConfigDict | str | None" = None,
    out: PathLike | None = None,
    name: str | None = None,
    seed: int = 0,
    max_gap: int | None = None,
    max_padding: int | None = None,
    max_length: int | None = None,
    budget: int | None = None,
    shots: int | None = None,
    spaced: bool | None = None,
    chat: bool = False,
    instruction: str | None = None,
    batch_size: int | None = None,
    trust_remote_code: bool = False,
) -> "Results":
    """Find each factor's limit and the causes of failure, and add them to the report and to diagnosis.csv.

    Args:
        subject: a workdir or a run's directory. Or, with `config`, a text model: a function from a list of
            prompts to a list of completions, "FILE.py:FUNCTION" or "hf:NAME".
        model: for stored runs, as for `evaluate`.
        task: for stored runs, as for `evaluate`. For a text model, it replaces the config's tasks.
        config: for a text model, the config whose tasks are tested, and whose training ranges count as `in`.
        out: for a text model, the workdir that receives its runs.
        name, seed: for a text model, as for `score`. The default name is the model's own. The seed also
            selects the few-shot examples.
        max_gap, max_padding, max_length: the caps. The defaults are at least 1,024, 1,024 and 128.
        budget: for a text model, the most prompts to send for each task. The default is 10,000 for "hf:NAME",
            and no limit for a function.
        shots: the number of solved training examples before each prompt. The default is 12 for "hf:NAME", and
            0 for a function.
        spaced: whether to separate the letters. The default is True only for "hf:NAME".
        chat: for "hf:NAME", whether to write the examples as turns of the model's chat template.
        instruction: text that precedes the examples. With `chat`, the default describes the strings' layout.
        batch_size: for "hf:NAME", the most prompts to decode together. The default is 32, or 256 with CUDA.
        trust_remote_code: for "hf:NAME", whether to execute Python code from the model's repository.

    Returns:
        The workdir's results, whose `diagnosis` has a row for each run and cause.

    Raises:
        UserError: no run can be diagnosed, an argument does not apply to `subject`, or a text model fails.
    """
    from ltd_jax.config import loading, parsing
    from ltd_jax.evaluation.text_models import TextOptions

    logs.configure_logging()
    caps = max_gap, max_padding, max_length
    options = TextOptions(budget, shots, spaced, chat, instruction, batch_size, trust_remote_code)
    if config is None and not callable(subject) and not str(subject).startswith("hf:"):
        if (out, name, seed, options) != (None, None, 0, TextOptions()):
            raise UserError(
                "out, name, seed, budget and prompt options apply only to a text model, with config."
            )
        return diagnose_runs(subject, model, task, caps, SavedWork())
    if config is None or out is None or model is not None:
        raise UserError('Diagnose a text model as diagnose(MODEL, config="quick", out="DIRECTORY").')
    study_config = parsing.parse_config(loading.get_config(config) if isinstance(config, str) else config)
    study_config = study_config if task is None else dataclasses.replace(study_config, tasks=task)
    return diagnose_text_model(subject, study_config, out, name, seed, caps, options, SavedWork())


def diagnose_runs(
    path: PathLike, model: Any, task: Any, caps: CapOverrides, saved_work: SavedWork
) -> "Results":
    """`diagnose` for stored runs, recording each save in `saved_work`."""
    from ltd_jax.study.diagnosis_runner import run_diagnoses

    return run_diagnoses(path, model, task, caps, saved_work)


def diagnose_text_model(
    model: Any,
    config: "StudyConfig",
    out: PathLike,
    name: str | None,
    seed: int,
    caps: CapOverrides,
    options: "TextOptions",
    saved_work: SavedWork,
) -> "Results":
    """`diagnose` for a text model, recording each save in `saved_work`."""
    from ltd_jax.study.text_runs import add_text_runs

    return add_text_runs(model, config, out, name, seed, caps, options, saved_work)


def score(
    test: PathLike,
    predictions: PathLike,
    out: PathLike,
    name: str | None = None,
    seed: int = 0,
    *,
    id_field: str = "id",
    completion_field: str | None = None,
) -> "Results":
    """Score any model's predictions for an exported test file, and store them as a run.

    Args:
        test: the test.jsonl that `ltd-jax data` wrote. If it is a grid, its cells join the run.
        predictions: a JSON Lines or CSV file.
        out: the workdir that receives the run.
        name: the model's name in the report. The default is the file's name.
        seed: distinguishes several runs of one model.
        id_field, completion_field: column names or dotted JSON paths, such as `filtered_resps.0`. The default
            completion field is `completion`, unless that appears to be the export's own answer key.

    Raises:
        UserError: a file is malformed, or `out` holds other results under this `name` and `seed`.
    """
    from ltd_jax.study.external_runs import add_external_runs

    return add_external_runs(test, predictions, out, name, seed, id_field, completion_field)


def compare(*workdirs: PathLike, out: PathLike | None = None, baseline: str | None = None) -> "Results":
    """Rebuild one workdir's report, or compare several `workdirs` in the directory `out`.

    With `baseline`, a model's name, the report gives every other model's difference from it.

    Raises:
        UserError: a workdir has no finished run, or `out` holds a study of its own.
    """
    from ltd_jax.study.reporting import compare_workdirs

    return compare_workdirs(workdirs, out, baseline)


def export_data(
    config: "StudyConfig", out: PathLike, file_format: str, grid: "GridSpec | None" = None
) -> "list[epath.Path]":
    """Write the examples of `config`'s tasks under `out`, as "jsonl" or "tfds". Returns the paths written.

    With `grid`, its examples and their controls replace the test split.
    """
    from ltd_jax.study.datasets import export_datasets

    return export_datasets(config, out, file_format, grid)
