"""Add the finished runs of workdirs to the published results.

python -m analysis.collect trials WORKDIR...     validation curves only, into analysis/recipes.csv
python -m analysis.collect paper WORKDIR...      runs and small weights files, into analysis/results/paper
"""

import argparse
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ltd_jax.config.schema import TUNABLE_KEYS
from ltd_jax.report.results import write_diagnosis_table, write_results
from ltd_jax.runtime import files
from ltd_jax.workdir import layout, records
from ltd_jax.workdir.records import RunRecord
from ltd_jax.workdir.validation import get_best_metrics, get_validation_rank

ANALYSIS_DIRECTORY = Path(__file__).parent
TRIALS_PATH = ANALYSIS_DIRECTORY / "recipes.csv"
TRIAL_KEYS = [*TUNABLE_KEYS, "train.batch_size", "train.steps", "data.seed", "data.validation_size", "seed"]
MAX_WEIGHTS_BYTES = 700_000  # Larger files would bloat the repository.


def get_best_validation(run: RunRecord) -> Mapping[str, Any] | None:
    """The metrics of the best validation of `run`, or None if none is finite."""
    return get_best_metrics(run.metrics.dropna().to_dict("records"))


def summarize_trial(run: RunRecord) -> dict[str, Any]:
    """The row of `run` in recipes.csv. A run without a finite validation has an accuracy of -1."""
    metrics = get_best_validation(run) or {"validation_accuracy": -1, "validation_loss": 0}
    settings = run.settings.to_flat_dict()
    return {
        "task": run.task,
        "model": run.model,
        **{key: settings[key] for key in TRIAL_KEYS},
        "status": run.status,
        "tokens": run.token_count,
        "validation_accuracy": metrics["validation_accuracy"],
        "validation_loss": round(metrics["validation_loss"], 5),
        "validation_curve": " ".join(f"{value:g}" for value in run.metrics.get("validation_accuracy", [])),
    }


def add_trials(runs: Sequence[RunRecord]) -> None:
    """Add `runs` to recipes.csv, replacing rows with the same settings."""
    tables = [pd.read_csv(TRIALS_PATH)] if TRIALS_PATH.exists() else []
    keys = ["model", "task", *TRIAL_KEYS]
    table = pd.concat([*tables, pd.DataFrame(map(summarize_trial, runs))]).drop_duplicates(keys, keep="last")
    table.sort_values(keys).to_csv(TRIALS_PATH, index=False, lineterminator="\n")


def add_runs(runs: Sequence[RunRecord], output_directory: Path) -> None:
    """Copy `runs` to a published workdir. A run replaces one of its name unless that validates better."""
    workdir = files.resolve_path(output_directory)
    files.write_json(workdir / layout.MARKER_FILE, {"format": layout.FORMAT_VERSION})
    for run in runs:
        run_directory = layout.get_run_directory(workdir, run.task, run.model, run.variant, run.seed)
        if not layout.is_finished(run_directory) or not _is_ranked_higher(
            records.read_run(run_directory), run
        ):
            _copy_run(Path(run.run_directory), Path(run_directory))
    published_runs = records.read_runs(workdir)
    write_results(published_runs, workdir / layout.RESULTS_FILE)
    write_diagnosis_table(published_runs, workdir / layout.DIAGNOSIS_TABLE_FILE)


def _is_ranked_higher(run: RunRecord, other: RunRecord) -> bool:
    return get_validation_rank(get_best_validation(run)) > get_validation_rank(get_best_validation(other))


def _copy_run(source_directory: Path, target_directory: Path) -> None:
    target_directory.mkdir(parents=True, exist_ok=True)
    for name in (layout.CONFIG_FILE, layout.SUMMARY_FILE, layout.OUTCOMES_FILE):
        shutil.copy(source_directory / name, target_directory)
    for name in (layout.WEIGHTS_FILE, layout.DIAGNOSIS_FILE, layout.RESOURCES_FILE):
        (target_directory / name).unlink(missing_ok=True)
        path = source_directory / name
        if path.exists() and path.stat().st_size <= MAX_WEIGHTS_BYTES:
            shutil.copy(path, target_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="trials, or the name of a directory under analysis/results")
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    flags = parser.parse_args()
    runs = [run for workdir in flags.workdirs for run in records.read_runs(files.resolve_path(workdir))]
    if flags.name == "trials":
        add_trials(runs)
    else:
        add_runs(runs, ANALYSIS_DIRECTORY / "results" / flags.name)


if __name__ == "__main__":
    main()
