"""Whether a model or a task is the one that a workdir's runs were trained with."""

import json
from collections.abc import Iterable
from pathlib import Path

from etils import epath

from ltd_jax.evaluation import reproduction
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import ModelSpec
from ltd_jax.models.signing import matches_signature
from ltd_jax.study import datasets
from ltd_jax.tasks.registry import TASKS, Task
from ltd_jax.training import checkpointing
from ltd_jax.workdir import layout
from ltd_jax.workdir.run_configs import StoredConfigs
from ltd_jax.workdir.schema import RunSummary, StoredConfig
from ltd_jax.workdir.signature import Signature

# The signature of each built-in model in format 1, whose runs store none.
FORMAT_1_SIGNATURES = Path(__file__).with_name("format1_signatures.json")


def select_task_runs(configs: StoredConfigs, name: str) -> StoredConfigs:
    return {directory: config for directory, config in configs.items() if config.task == name}


def select_model_runs(configs: StoredConfigs, name: str) -> StoredConfigs:
    """External predictions have no model to compare, and are left out."""
    return {
        directory: config
        for directory, config in configs.items()
        if config.model == name and config.kind != "outside"
    }


def has_same_data(task: Task, config: StoredConfig) -> bool:
    return datasets.load_splits(task, config.settings.data, None).checksum == config.data_checksum


def find_stored_task(config: StoredConfig, tasks: Iterable[Task]) -> Task | None:
    """The one of `tasks`, or the built-in task, that generates a stored run's examples."""
    candidates = (task for task in (*tasks, *TASKS.values()) if task.name == config.task)
    return next((task for task in candidates if has_same_data(task, config)), None)


def describe_mismatch(model_spec: ModelSpec, tasks: Iterable[Task], configs: StoredConfigs) -> str | None:
    """Why `model_spec` is not the model of every run in `configs`, or None if it is."""
    verified_keys, undecided_runs = set(), {}
    for directory, config in sorted(configs.items(), key=lambda item: not item[1].model_signature):
        # Runs with equal keys were stored as one model, so one can verify another that has no weights.
        key = config.model_source or config.settings.model
        if model_spec.is_built_in == bool(config.model_source):
            return f"only one of it and the model of the run {directory.name} is built in"
        if config.model_signature:
            if not matches_signature(model_spec, config.model_signature):
                return f"its parameters, logits or gradients differ from those of the run {directory.name}"
            verified_keys.add(key)
        elif not (model_spec.is_built_in and key in verified_keys):
            is_reproduced = _reproduces_run(model_spec, tasks, directory, config)
            if is_reproduced is False:
                return f"its results with the weights of the run {directory.name} differ from the stored ones"
            if is_reproduced:
                verified_keys.add(key)
            else:
                undecided_runs[key] = directory
    for key, directory in undecided_runs.items():
        if key not in verified_keys and not _is_unchanged_built_in(model_spec):
            return (
                f"it cannot be compared with the run {directory.name}, which is unsigned. That needs the "
                f"run's {layout.WEIGHTS_FILE} or checkpoints, and its task in the config"
            )
    return None


def _reproduces_run(
    model_spec: ModelSpec, tasks: Iterable[Task], run_directory: epath.Path, config: StoredConfig
) -> bool | None:
    """None if the run has nothing to compare."""
    settings, checkpoint_directory = config.settings, run_directory / layout.CHECKPOINTS_DIRECTORY
    if not dict(settings.model.options).keys() <= model_spec.option_names:
        return False
    if not ((run_directory / layout.WEIGHTS_FILE).exists() or checkpoint_directory.exists()):
        return None
    model, task = FlatModel(model_spec, settings.model), find_stored_task(config, tasks)
    validation = datasets.load_splits(task, settings.data, None).validation if task else None
    if reproduction.has_stored_results(run_directory):
        return reproduction.reproduces_results(model, run_directory, settings.seed, validation)
    if not (checkpoint := checkpointing.restore_checkpoint(checkpoint_directory)):
        return None
    summary = RunSummary(metrics=checkpoint.metrics)
    return reproduction.reproduces_summary(model, checkpoint.best_params, summary, settings.seed, validation)


def _is_unchanged_built_in(model_spec: ModelSpec) -> bool:
    stored = json.loads(FORMAT_1_SIGNATURES.read_text()).get(model_spec.name)
    return bool(
        model_spec.is_built_in and stored and matches_signature(model_spec, Signature.from_json(stored))
    )
