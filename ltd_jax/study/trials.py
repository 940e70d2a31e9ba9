"""A workdir's search trials, and the two files that summarize them: `trials.csv` and `tuned.json`."""

import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from etils import epath

from ltd_jax.config.schema import OPTION_PREFIX, TUNABLE_KEYS, RunSettings
from ltd_jax.runtime import files
from ltd_jax.study.tuned_settings import Values, get_conditions
from ltd_jax.workdir import layout, records, run_configs
from ltd_jax.workdir.signature import Signature
from ltd_jax.workdir.validation import get_best_metrics, get_validation_rank

VARIANT_PREFIX = "trial="
_FAILED_SCORE = -1.0


@dataclass(frozen=True)
class Trial:
    task: str
    model: str
    number: int
    settings: RunSettings
    model_signature: Signature | None
    status: str  # "finished", "pruned", "diverged" or "out_of_memory".
    best_metrics: dict[str, Any] | None

    @classmethod
    def read(cls, run_directory: epath.Path) -> Self:
        config, summary = run_configs.read_config(run_directory), records.read_summary(run_directory)
        return cls(
            task=config.task,
            model=config.model,
            number=int(config.variant.removeprefix(VARIANT_PREFIX)),
            settings=config.settings,
            model_signature=config.model_signature,
            status=summary.status.replace("paused", "pruned"),
            best_metrics=get_best_metrics(summary.metrics),
        )

    @property
    def tunable_values(self) -> Values:
        values = self.settings.to_flat_dict()
        return {key: values[key] for key in values if key in TUNABLE_KEYS or key.startswith(OPTION_PREFIX)}

    @property
    def score(self) -> float:
        return compute_score(
            self.best_metrics if self.status in ("finished", "pruned") else None, self.settings
        )


def compute_score(metrics: dict[str, Any] | None, settings: RunSettings) -> float:
    """`get_validation_rank` as the one number that Optuna needs. The loss is scaled to only break ties."""
    if not metrics:
        return _FAILED_SCORE
    accuracy, negated_loss = get_validation_rank(metrics)
    return accuracy + negated_loss / (1 - negated_loss) / settings.data.validation_size


def compute_mean_score(trials: Sequence[Trial]) -> float:
    """The mean over tasks of each task's best score."""
    return statistics.fmean(trial.score for trial in _get_best_by_task(trials).values())


def write_summaries(workdir: epath.Path, conditions: Values, round_size: int) -> None:
    """Rebuild both files from every trial in `workdir`, whichever command searched it."""
    trials = [
        Trial.read(run_directory)
        for run_directory, config in run_configs.read_stored_configs(workdir).items()
        if config.kind == "trial" and (run_directory / layout.SUMMARY_FILE).exists()
    ]
    trials.sort(key=lambda trial: (trial.model.casefold(), trial.task, trial.number))
    _write_trial_table(workdir / layout.TRIALS_FILE, trials, round_size)
    finished_by_model: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.status == "finished" and get_conditions(trial.settings) == conditions:
            finished_by_model.setdefault(trial.model, []).append(trial)
    models = {
        model: {
            "signature": signature.to_json() if (signature := finished_trials[0].model_signature) else None,
            "trials": 1 + max(trial.number for trial in trials if trial.model == model),
            **_choose_settings(finished_trials),
        }
        for model, finished_trials in finished_by_model.items()
    }
    files.write_json(workdir / layout.TUNED_FILE, {"conditions": conditions, "models": models})


def _write_trial_table(path: epath.Path, trials: Sequence[Trial], round_size: int) -> None:
    stored_rounds = {}
    if path.exists():  # An earlier command may have had another round size.
        with layout.wrap_schema_errors(path):
            table = pd.read_csv(io.BytesIO(path.read_bytes()), dtype=str, keep_default_na=False)
            stored_rounds = table.set_index(["task", "model", "trial"])["round"].to_dict()
    rows = [
        {
            "task": trial.task,
            "model": trial.model,
            "trial": trial.number,
            "round": stored_rounds.get(
                (trial.task, trial.model, str(trial.number)), trial.number // round_size + 1
            ),
            "status": trial.status,
            "validation_accuracy": (trial.best_metrics or {}).get("validation_accuracy"),
            "validation_loss": (trial.best_metrics or {}).get("validation_loss"),
            **trial.tunable_values,
        }
        for trial in trials
    ]
    files.write_bytes(
        path, pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n").encode()
    )


def _choose_settings(finished_trials: Sequence[Trial]) -> dict[str, Any]:
    """The static settings with the best mean over the most tasks, and each task's best trial with them."""
    trials_by_static_settings: dict[object, list[Trial]] = {}
    for trial in finished_trials:
        model, train = trial.settings.model, trial.settings.train
        trials_by_static_settings.setdefault((model, train.optimizer, train.curriculum_fraction), []).append(
            trial
        )
    chosen_trials = max(
        trials_by_static_settings.values(),
        key=lambda trials: (len(_get_best_by_task(trials)), compute_mean_score(trials)),
    )
    best_values = {task: trial.tunable_values for task, trial in _get_best_by_task(chosen_trials).items()}
    # A task that was not searched gets the median of the others' training settings.
    settings = {
        key: value
        if key.startswith("model.")
        else statistics.median_low(row[key] for row in best_values.values())
        for key, value in chosen_trials[0].tunable_values.items()
    }
    # A task that finished no trial with the chosen static settings keeps those of its own best trial.
    tasks = {task: trial.tunable_values for task, trial in _get_best_by_task(finished_trials).items()}
    for task, values in best_values.items():
        tasks[task] = {key: value for key, value in values.items() if key.startswith("train.")}
    return {"settings": settings, "tasks": tasks}


def _get_best_by_task(trials: Sequence[Trial]) -> dict[str, Trial]:
    ascending = sorted(trials, key=lambda trial: (trial.status == "finished", trial.score))
    return dict(sorted({trial.task: trial for trial in ascending}.items()))
