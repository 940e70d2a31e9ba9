"""A run's result files, and `RunRecord`, which holds them in memory. Reports are built from records alone."""

import gzip
import io
import zlib
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from etils import epath

from ltd_jax.config.schema import RunSettings
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import layout, run_configs
from ltd_jax.workdir.diagnosis import Diagnosis, read_diagnosis
from ltd_jax.workdir.resources import Resources, read_resources
from ltd_jax.workdir.schema import RunSummary
from ltd_jax.workdir.signature import Signature

REBUILD_HINT = (
    "Run the study's command again, which rebuilds it from the checkpoint, or restore it from a copy."
)


@dataclass(frozen=True, eq=False)
class RunRecord:
    """One finished run: the fields of its `StoredConfig` and `RunSummary`, and its tables.

    `docs/workdir.md` describes each column.
    """

    task: str
    model: str
    settings: RunSettings
    # One row per test example: id, region, padding, gap, length, completion_length, correct, correct_tokens,
    # first_error. Optional: control_correct and valid_repair (-1 where they do not apply), and nonfinite.
    # The scores of a row whose nonfinite is 1 are meaningless.
    outcomes: pd.DataFrame
    variant: str = ""
    kind: str = "run"
    status: str = "finished"
    param_count: int | None = None
    token_count: int | None = None
    tuned: bool = False
    data_checksum: str = ""
    # Empty for a built-in model. The report replaces it to distinguish different models of one name.
    model_source: str = ""
    model_signature: Signature | None = None
    environment: dict[str, str] = field(default_factory=dict)
    # One row per validation: step, train_loss, validation_accuracy (in percent), validation_loss.
    metrics: pd.DataFrame = field(default_factory=pd.DataFrame)
    failures: list[dict[str, Any]] = field(default_factory=list)
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    # One row per cell of `ltd-jax evaluate`: padding, gap, length, correct, total, control_correct (equal to
    # correct within the trained gaps) and nonfinite_position (-1, or else total is 0).
    grid: pd.DataFrame = field(default_factory=pd.DataFrame)
    diagnosis: Diagnosis | None = None
    resources: Resources = Resources()
    run_directory: epath.Path | None = None

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def label(self) -> str:
        return layout.format_label(self.model, self.variant)


def write_table(path: epath.Path, table: pd.DataFrame) -> None:
    """Write `table` as gzipped CSV, whose checksum detects corruption. Equal tables give equal bytes."""
    content = table.to_csv(index=False, lineterminator="\n").encode()
    files.write_bytes(path, gzip.compress(content, compresslevel=6, mtime=0))


def read_table(path: epath.Path) -> pd.DataFrame:
    """Read a file from `write_table`. Raises UserError if it is corrupt."""
    content = path.read_bytes()
    try:
        table = pd.read_csv(io.BytesIO(gzip.decompress(content)))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and run the command that made it.") from None
    if path.name == layout.GRID_FILE and "nonfinite_position" not in table:  # Format 1 has no such column.
        table["nonfinite_position"] = -1
    return table


def write_summary(run_directory: epath.Path, summary: RunSummary) -> None:
    """Write or replace a run's `summary.json`."""
    files.write_json(run_directory / layout.SUMMARY_FILE, summary.to_json())


def read_summary(run_directory: epath.Path) -> RunSummary:
    """Parse a run's `summary.json`. Raises UserError if it is missing or malformed."""
    path = run_directory / layout.SUMMARY_FILE
    if not path.exists():
        raise UserError(f"{path} is missing. {REBUILD_HINT}")
    try:
        content = files.read_json(path)
    except UserError:
        raise UserError(f"{path} is damaged: it is not valid JSON. Delete it. {REBUILD_HINT}") from None
    with layout.wrap_schema_errors(path):
        return RunSummary.from_json(content)


def read_run(run_directory: epath.Path) -> RunRecord:
    """Read a finished run. Raises UserError if one of its files is malformed."""
    config, summary = run_configs.read_config(run_directory), read_summary(run_directory)
    grid_path = run_directory / layout.GRID_FILE
    with layout.wrap_schema_errors(run_directory / layout.SUMMARY_FILE):
        metrics = pd.DataFrame(summary.metrics, dtype=float)
    return RunRecord(
        task=config.task,
        model=config.model,
        settings=config.settings,
        outcomes=read_table(run_directory / layout.OUTCOMES_FILE),
        variant=config.variant,
        kind=config.kind,
        status=summary.status,
        param_count=summary.param_count,
        token_count=summary.token_count,
        tuned=config.tuned,
        data_checksum=config.data_checksum,
        model_source=config.model_source,
        model_signature=config.model_signature,
        environment=summary.environment,
        metrics=metrics,
        failures=summary.failures,
        baselines=summary.baselines,
        grid=read_table(grid_path) if grid_path.exists() else pd.DataFrame(),
        diagnosis=read_diagnosis(run_directory),
        resources=read_resources(run_directory),
        run_directory=run_directory,
    )


def read_runs(path: epath.Path) -> list[RunRecord]:
    """Read the finished runs of `path`, which is a workdir or one run directory."""
    records = files.map_parallel(
        lambda directory: read_run(directory) if layout.is_finished(directory) else None,
        run_configs.list_verified_run_directories(path),
    )
    return [record for record in records if record]
