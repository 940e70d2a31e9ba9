"""Adding planned runs to a workdir, once their tasks and models are verified against its stored runs."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ltd_jax.config.schema import ExecutionSettings
from ltd_jax.errors import UserError
from ltd_jax.runtime import devices
from ltd_jax.study import identity
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.workdir import run_configs


def register_runs(runs: Sequence[RunSpec]) -> None:
    """Write each new run's config. The caller holds the workdir's lock.

    Raises:
        UserError: a run conflicts with a stored one. Nothing is then written.
    """
    with ThreadPoolExecutor(devices.get_core_count()) as pool:  # XLA releases the GIL while it compiles.
        list(pool.map(RunSpec.compute_signature, {run.signature_arguments: run for run in runs}.values()))
    configs = {run.directory: run.create_stored_config() for run in runs}
    run_configs.register_configs(runs[0].workdir, configs, functools.partial(_verify_code, runs))


def _verify_code(runs: Sequence[RunSpec], stored_configs: run_configs.StoredConfigs) -> None:
    _verify_tasks(runs, stored_configs)
    _verify_models(runs, stored_configs)


def _verify_tasks(runs: Sequence[RunSpec], stored_configs: run_configs.StoredConfigs) -> None:
    """Checksums differ between test sets, so for a run with another one its own data is generated again."""
    for run in {(run.task, run.settings.data): run for run in runs}.values():
        for run_directory, config in identity.select_task_runs(stored_configs, run.task.name).items():
            is_comparable = config.settings.data.has_same_test_set(run.settings.data)
            if not (is_comparable or config.kind == "outside" or identity.has_same_data(run.task, config)):
                raise UserError(
                    f"{run.workdir} holds another task called {run.task.name}: its strings differ from "
                    f"those of the run {run_directory.name}. Nothing was changed. "
                    "Give another --workdir, or undo the edit to the task, or rename it."
                )


def _verify_models(runs: Sequence[RunSpec], stored_configs: run_configs.StoredConfigs) -> None:
    """Reject a model that differs from the stored one of its name. Then sign the unsigned stored runs."""
    workdir, tasks = runs[0].workdir, list(dict.fromkeys(run.task for run in runs))
    configs_by_model = {
        model_spec: identity.select_model_runs(stored_configs, model_spec.name)
        for model_spec in dict.fromkeys(run.model_spec for run in runs)
    }
    for model_spec, configs in configs_by_model.items():
        if cause := identity.describe_mismatch(model_spec, tasks, configs):
            raise UserError(
                f"{workdir} holds another model called {model_spec.name}: {cause}. Nothing was changed. "
                "Give another --workdir, or undo the edit to the model, or rename the edited model."
            )
    for model_spec, configs in configs_by_model.items():
        for run_directory, config in configs.items():
            if not config.model_signature and (task := identity.find_stored_task(config, tasks)):
                stored_run = RunSpec(workdir, task, model_spec, config.settings, ExecutionSettings())
                if signature := stored_run.compute_signature():
                    run_configs.write_signature(run_directory, signature)
