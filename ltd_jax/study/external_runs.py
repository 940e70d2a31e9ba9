"""Storing an external model's scored predictions as runs of a workdir."""

import logging
from collections.abc import Sequence

import pandas as pd
from etils import epath

from ltd_jax.config.parsing import validate_value
from ltd_jax.config.schema import DataSettings, RunSettings
from ltd_jax.data.grid_cells import AXES
from ltd_jax.errors import UserError
from ltd_jax.evaluation.external_scoring import GRID_CHECKSUM_PREFIX, ExternalResult, score_predictions
from ltd_jax.report.results import Results
from ltd_jax.runtime import files
from ltd_jax.study.grid_saver import merge_cells
from ltd_jax.study.reporting import write_reports
from ltd_jax.workdir import access, layout, records, run_configs
from ltd_jax.workdir.schema import StoredConfig

logger = logging.getLogger(__name__)


def add_external_runs(
    test: epath.PathLike,
    predictions: epath.PathLike,
    out: epath.PathLike,
    name: str | None,
    seed: int,
    id_field: str,
    completion_field: str | None,
) -> Results:
    """See `api.score`. There is one run for each task in `test`."""
    [seed] = validate_value("seed", [seed])  # Wrapped, so that a list is refused instead of read as a sweep.
    workdir, predictions_path = files.resolve_path(out), files.resolve_path(predictions)
    model_name = name or predictions_path.stem
    results = score_predictions(files.resolve_path(test), predictions_path, id_field, completion_field)
    with access.open_workdir(workdir):
        store_external_results(workdir, model_name, seed, results)
        return write_reports(workdir)


def create_config(task: str, model: str, seed: int, settings: DataSettings, checksum: str) -> StoredConfig:
    return StoredConfig(
        task=task, model=model, kind="outside", data_checksum=checksum, settings=RunSettings(seed, settings)
    )


def check_conflicts(workdir: epath.Path, config: StoredConfig) -> None:
    """Raise UserError if `config` conflicts with a stored run. The caller holds the lock."""
    run_directory = _get_run_directory(workdir, config)
    is_new = not (run_directory / layout.CONFIG_FILE).exists()
    run_configs.register_configs(workdir, {run_directory: config})
    if is_new:  # If the model then fails, the workdir must not keep an unfinished run.
        files.remove_path(run_directory / layout.CONFIG_FILE)


def store_external_results(
    workdir: epath.Path, model_name: str, seed: int, results: Sequence[ExternalResult]
) -> None:
    """Write a run for each of `results`. The caller holds the lock.

    A grid's cells join the stored run. If there is none, the grid's examples serve as the run's test set
    until a real one is scored.

    Raises:
        UserError: `workdir` holds other results under this name and seed. Nothing is then written.
    """
    configs = [
        create_config(result.task, model_name, seed, result.settings, result.data_checksum)
        for result in results
    ]
    for config, result in zip(configs, results, strict=True):
        if _has_other_results(_get_run_directory(workdir, config), result):
            raise UserError(
                f"{workdir} already holds other results for {model_name}. Give another --name or --seed."
            )
    run_configs.register_configs(workdir, {_get_run_directory(workdir, config): config for config in configs})
    for config, result in zip(configs, results, strict=True):
        run_directory = _get_run_directory(workdir, config)
        if result.grid is None or not layout.is_finished(run_directory):
            _write_outcomes(run_directory, config, result)
        if result.grid is not None:
            cells = merge_cells(pd.concat([_read_grid(run_directory), result.grid]))
            records.write_table(run_directory / layout.GRID_FILE, cells)
            if not _has_test_set(run_directory):
                logger.warning(
                    "%s has no scored test set, so its accuracy by region is that of its first grid. "
                    "Score an export without a grid under the same --name to replace it.",
                    run_directory.name,
                )


def _get_run_directory(workdir: epath.Path, config: StoredConfig) -> epath.Path:
    return layout.get_run_directory(workdir, config.task, config.model, "", config.settings.seed)


def _has_test_set(run_directory: epath.Path) -> bool:
    if not layout.is_finished(run_directory):
        return False
    return not run_configs.read_config(run_directory).data_checksum.startswith(GRID_CHECKSUM_PREFIX)


def _read_grid(run_directory: epath.Path) -> pd.DataFrame | None:
    path = run_directory / layout.GRID_FILE
    return records.read_table(path) if path.exists() else None


def _has_other_results(run_directory: epath.Path, result: ExternalResult) -> bool:
    if result.grid is not None:  # Cells of equal size have the same examples.
        cells = pd.concat([_read_grid(run_directory), result.grid]).drop_duplicates()
        return bool(cells.duplicated([*AXES, "total"]).any())
    path = run_directory / layout.OUTCOMES_FILE
    return _has_test_set(run_directory) and records.read_table(path).to_csv() != result.outcomes.to_csv()


def _write_outcomes(run_directory: epath.Path, config: StoredConfig, result: ExternalResult) -> None:
    if not _has_test_set(run_directory):
        # In this order, a kill never leaves a grid's outcomes under a test set's config.
        files.remove_path(run_directory / layout.OUTCOMES_FILE)
        run_configs.write_config(run_directory, config)
    records.write_summary(run_directory, result.summary)
    records.write_table(run_directory / layout.OUTCOMES_FILE, result.outcomes)
