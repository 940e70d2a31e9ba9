"""Expanding a config into its runs: every task, model, point of the sweep and seed."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from etils import epath

from ltd_jax import limits
from ltd_jax.config.parsing import StudyConfig, validate_data_settings
from ltd_jax.config.schema import OPTION_PREFIX, RunSettings
from ltd_jax.errors import UserError, make_unknown_name_error
from ltd_jax.models.registry import ModelSpec, load_model_spec
from ltd_jax.study import earlier_settings, identity
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.study.selection import resolve_components
from ltd_jax.study.tuned_settings import load_tuned_settings
from ltd_jax.study.width_search import find_nearest_width
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.user_tasks import get_task
from ltd_jax.workdir import run_configs
from ltd_jax.workdir.schema import StoredConfig


def plan_runs(config: StudyConfig, workdir: epath.Path) -> list[RunSpec]:
    """The runs of `config`, ordered by seed so that a time limit leaves complete seeds. Writes nothing.

    A setting comes from the first of: the user, an earlier release's run in `workdir`, the config, the tuned
    settings, and the schema's default.
    """
    stored_configs = run_configs.read_stored_configs(workdir)
    tasks, model_specs = _resolve_tasks_and_models(config, stored_configs)
    _check_option_names(config, model_specs)
    tuned_settings = load_tuned_settings(config.tuned)
    sweep_size = math.prod(map(len, config.sweep_axes.values()))
    run_count = len(config.seeds) * len(tasks) * len(model_specs) * sweep_size
    fix = "Sweep fewer values, or split the study."
    limits.check_limit("The number of runs", run_count, limits.MAX_RUN_COUNT, fix)

    is_search = config.search.is_enabled
    earlier_configs = earlier_settings.read_earlier_configs(workdir, is_search) if stored_configs else {}
    runs = []
    for task, model_spec in itertools.product(tasks, model_specs):
        for variant, config_values in _expand_sweep(config, model_spec):
            tuned_values = tuned_settings.get_values(model_spec.name, task.name)
            settings = _resolve_settings(tuned_values | config_values, model_spec)
            is_tuned = tuned_settings.is_tuned_for(model_spec, task.name, settings)
            run = RunSpec(workdir, task, model_spec, settings, config.execution, variant, is_tuned=is_tuned)
            if earlier_config := earlier_configs.get((task.name, model_spec.name, variant)):
                given_keys = config_values.keys() & config.given_keys
                given_keys |= set() if tuned_settings.is_built_in else set(tuned_values)
                run = _apply_earlier_config(run, earlier_config, given_keys)
            runs.append(run)
    return [
        dataclasses.replace(run, settings=dataclasses.replace(run.settings, seed=seed))
        for seed in config.seeds
        for run in runs
    ]


def _resolve_tasks_and_models(
    config: StudyConfig, stored_configs: run_configs.StoredConfigs
) -> tuple[list[Task], list[ModelSpec]]:
    def matches_stored_task(task: Task, name: str) -> bool:
        configs = identity.select_task_runs(stored_configs, name).values()
        return all(identity.has_same_data(task, stored_config) for stored_config in configs)

    def matches_stored_model(model_spec: ModelSpec, name: str) -> bool:
        return not identity.describe_mismatch(
            model_spec, tasks, identity.select_model_runs(stored_configs, name)
        )

    tasks = resolve_components(config.tasks, "task", get_task, matches_stored_task)
    return tasks, resolve_components(config.models, "model", load_model_spec, matches_stored_model)


def _check_option_names(config: StudyConfig, model_specs: Sequence[ModelSpec]) -> None:
    known_names = sorted({name for model_spec in model_specs for name in model_spec.option_names})
    for key in config.run_values:
        if key.startswith(OPTION_PREFIX) and (name := key.removeprefix(OPTION_PREFIX)) not in known_names:
            hint = "An option must be a field of one of the chosen models."
            raise make_unknown_name_error(
                "model option", name, known_names or ["(these models have none)"], hint
            )


def _expand_sweep(config: StudyConfig, model_spec: ModelSpec) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label and the config's values at each point of the sweep, without the options of other models."""
    option_keys = {OPTION_PREFIX + name for name in model_spec.option_names}
    values = {
        key: value
        for key, value in config.run_values.items()
        if (key in option_keys if key.startswith(OPTION_PREFIX) else value is not None)
    }
    axes = {key: axis for key, axis in config.sweep_axes.items() if key in values}
    for coordinates in itertools.product(*axes.values()):
        point = dict(zip(axes, coordinates, strict=True))
        yield ",".join(f"{key}={value}" for key, value in point.items()), values | point


def _resolve_settings(values: dict[str, Any], model_spec: ModelSpec) -> RunSettings:
    settings = RunSettings.from_flat_dict(values)
    validate_data_settings(settings)
    if settings.train.dropout and "dropout_rate" not in model_spec.field_names:
        raise UserError(
            f"train.dropout is {settings.train.dropout}, but the model {model_spec.name} has no field "
            "dropout_rate. Add one and pass it to its dropout layers, or set train.dropout to 0."
        )
    if param_count := values.get("model.parameters"):
        width = find_nearest_width(model_spec, settings.model, param_count)
        return RunSettings.from_flat_dict(values | {"model.width": width})
    return settings


def _apply_earlier_config(run: RunSpec, earlier_config: StoredConfig, given_keys: Collection[str]) -> RunSpec:
    if "model.parameters" in given_keys:
        given_keys = {*given_keys, "model.width"}
    settings = earlier_settings.restore_settings(run.settings, earlier_config.settings, given_keys)
    if settings == run.settings:
        return run
    return dataclasses.replace(
        run, settings=settings, is_tuned=earlier_config.tuned, version=earlier_config.version
    )
