"""Bayesian search, in rounds.

A round chooses each model's static settings, such as its width, and trains a batch of trials with them on
each task. After a third of the steps, the worse half of each batch is pruned. Only the trials' directories
are stored: Optuna's studies are rebuilt from them for every round.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ltd_jax import limits
from ltd_jax.config.parsing import StudyConfig
from ltd_jax.config.schema import RunSettings
from ltd_jax.errors import UserError
from ltd_jax.runtime import distributed
from ltd_jax.study import trials
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.study.search_space import create_optuna_study, create_search_space, read_stored_values
from ltd_jax.study.trials import Trial
from ltd_jax.study.tuned_settings import get_conditions
from ltd_jax.workdir import layout, records, run_configs
from ltd_jax.workdir.validation import get_best_metrics

logger = logging.getLogger(__name__)


class Search:
    """Call `propose_round` and `train_round` in turn, until the first returns no run or the second False."""

    def __init__(self, config: StudyConfig, base_runs: Sequence[RunSpec]) -> None:
        """`base_runs` has one untuned run for each task and model."""
        self._config, self._base_runs, self._workdir = config, base_runs, base_runs[0].workdir
        self._conditions = get_conditions(base_runs[0].settings)
        self._trials: dict[RunSpec, Trial] = {}  # Of the completed rounds.
        self._trial_numbers = range(0)  # Of the current round.
        self._trial_batches: list[list[RunSpec]] = []  # Of the current round: one for each task and model.
        limits.check_limit(
            "search.trials times the number of models and tasks",
            (config.search.trials or 0) * len(base_runs),
            limits.MAX_RUN_COUNT,
            "Lower search.trials, or search fewer models or tasks.",
        )
        if config.sweep_axes or len(config.seeds) > 1 or config.run_values["model.parameters"]:
            raise UserError(
                "A search takes one seed, no lists of values and no model.parameters. Give sizes as "
                "search.widths and search.layers, and use the rest with the tuned.json that it writes."
            )
        self._check_conditions()

    @property
    def is_complete(self) -> bool:
        """Whether every trial has run or, under a budget in minutes, at least one round."""
        trial_count, settings = len(self._trials) // len(self._base_runs), self._config.search
        return trial_count == settings.trials or bool(settings.minutes and trial_count)

    @property
    def finished_runs(self) -> list[RunSpec]:
        return [run for run, trial in self._trials.items() if trial.status == "finished"]

    def propose_round(self) -> list[RunSpec]:
        """The next round's trials, or an empty list if `search.trials` have run."""
        start, settings = self._trial_numbers.stop, self._config.search
        stop = start + settings.round_size
        self._trial_numbers = range(start, min(stop, settings.trials or stop))
        if not self._trial_numbers:
            return []
        with distributed.synchronize_processes():
            static_values: dict[str, dict[str, Any]] = {}
            for base_run in self._base_runs:
                if base_run.model_spec.name not in static_values:
                    static_values[base_run.model_spec.name] = self._propose_static_values(base_run)
            self._trial_batches = [
                self._propose_trials(base_run, static_values[base_run.model_spec.name])
                for base_run in self._base_runs
            ]
        return list(itertools.chain(*self._trial_batches))

    def train_round(self, train_runs: Callable[[Mapping[RunSpec, int]], bool]) -> bool:
        """`train_runs` trains each run to a step. Both it and this return False if they were stopped."""
        numbers, round_size = self._trial_numbers, self._config.search.round_size
        message = "Round %d: trials %d to %d of each model and task."
        logger.info(message, numbers[0] // round_size + 1, numbers[0], numbers[-1])
        runs = list(itertools.chain(*self._trial_batches))
        first_stage = [run for run in runs if not (run.directory / layout.SUMMARY_FILE).exists()]
        if not train_runs({run: _get_pruning_step(run) for run in first_stage}):
            return False
        promoted_runs = [run for batch in self._trial_batches for run in _select_better_half(batch)]
        second_stage = [
            run for run in promoted_runs if records.read_summary(run.directory).status == "paused"
        ]
        if not train_runs({run: run.settings.train.steps for run in second_stage}):
            return False
        self._trials |= {run: Trial.read(run.directory) for run in runs}
        if distributed.is_primary_process():
            trials.write_summaries(self._workdir, self._conditions, round_size)
        return True

    def _check_conditions(self) -> None:
        """`tuned.json` compares all of a workdir's trials, so a new model or task needs the same budget."""
        stored_conditions = [
            get_conditions(config.settings)
            for config in run_configs.read_stored_configs(self._workdir).values()
            if config.kind == "trial"
        ]
        if stored_conditions and self._conditions not in stored_conditions:
            stored = stored_conditions[0]
            key = next(key for key, value in self._conditions.items() if value != stored[key])
            raise UserError(
                f"{self._workdir} holds another search: {key} is {stored[key]!r} in its trials and "
                f"{self._conditions[key]!r} now. Give another --workdir, or set it back."
            )

    def _propose_static_values(self, base_run: RunSpec) -> dict[str, Any]:
        """The observations are the model's earlier rounds, each scored by its mean over the tasks."""
        distributions = create_search_space(self._config, base_run.model_spec).static
        if stored_values := read_stored_values(
            _create_trial(base_run, self._trial_numbers[0]), distributions
        ):
            return stored_values
        model_trials = (trial for trial in self._trials.values() if trial.model == base_run.model_spec.name)
        round_size = self._config.search.round_size
        rounds = [
            list(group) for _, group in itertools.groupby(model_trials, lambda t: t.number // round_size)
        ]
        history = [
            (round_trials[0].settings, trials.compute_mean_score(round_trials)) for round_trials in rounds
        ]
        study = create_optuna_study(distributions, history, self._get_seed_text(base_run, "shape"), 3)
        return study.ask(distributions).params

    def _propose_trials(self, base_run: RunSpec, static_values: dict[str, Any]) -> list[RunSpec]:
        space = create_search_space(self._config, base_run.model_spec)
        distributions, names = space.static | space.per_trial, (base_run.model_spec.name, base_run.task.name)
        history = [
            (trial.settings, trial.score)
            for trial in self._trials.values()
            if (trial.model, trial.task) == names
        ]
        study = create_optuna_study(
            distributions, history, self._get_seed_text(base_run, base_run.task.name), 4
        )
        runs = []
        for number in self._trial_numbers:
            run = _create_trial(base_run, number)
            study.enqueue_trial(static_values)
            values = study.ask(distributions).params | read_stored_values(run, distributions)
            settings = RunSettings.from_flat_dict(run.settings.to_flat_dict() | values)
            runs.append(dataclasses.replace(run, settings=settings))
        return runs

    def _get_seed_text(self, base_run: RunSpec, purpose: str) -> str:
        """Distinct for each round, or every round would start with the same points."""
        return f"{base_run.settings.seed} {base_run.model_spec.name} {purpose} {self._trial_numbers[0]}"


def _create_trial(base_run: RunSpec, number: int) -> RunSpec:
    variant = f"{trials.VARIANT_PREFIX}{number}"
    return dataclasses.replace(base_run, variant=variant, kind="trial", is_tuned=False)


def _get_pruning_step(run: RunSpec) -> int:
    validation_steps = run.settings.train.validation_steps
    return validation_steps[math.ceil(len(validation_steps) / 3) - 1]


def _select_better_half(trial_batch: Sequence[RunSpec]) -> list[RunSpec]:
    """Ranked on the metrics up to the pruning step, so that a resumed search makes the same choice."""

    def compute_early_score(run: RunSpec) -> float:
        summary, pruning_step = records.read_summary(run.directory), _get_pruning_step(run)
        metrics = [row for row in summary.metrics if row["step"] <= pruning_step]
        has_reached_step = summary.status == "finished" or any(row["step"] == pruning_step for row in metrics)
        return trials.compute_score(get_best_metrics(metrics) if has_reached_step else None, run.settings)

    return sorted(trial_batch, key=compute_early_score, reverse=True)[: math.ceil(len(trial_batch) / 2)]
