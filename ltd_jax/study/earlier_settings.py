"""Keeping an earlier release's settings in its workdirs, so that they resume after a config is retuned."""

from collections.abc import Collection

from etils import epath
from packaging.version import Version

from ltd_jax.config.schema import RunSettings
from ltd_jax.version import VERSION
from ltd_jax.workdir import layout, run_configs
from ltd_jax.workdir.schema import StoredConfig

# These define the experiment and are never retuned, so a difference in them is a conflict.
_EXPERIMENT_PREFIXES = ("seed", "data.", "train.loss")


def read_earlier_configs(workdir: epath.Path, is_search: bool) -> dict[tuple[str, str, str], StoredConfig]:
    """The configs that an earlier release planned, by task, model and variant. A trial has no variant."""
    configs = {}
    for run_directory in layout.list_run_directories(workdir):
        config = run_configs.read_config(run_directory)
        with layout.wrap_schema_errors(run_directory / layout.CONFIG_FILE):
            is_earlier = Version(config.version) < Version(VERSION)
        if is_earlier and config.kind == ("trial" if is_search else "run"):
            configs[config.task, config.model, "" if is_search else config.variant] = config
    return configs


def restore_settings(settings: RunSettings, stored: RunSettings, given_keys: Collection[str]) -> RunSettings:
    """`settings`, with the `stored` value of each key that the user did not give."""

    def is_restored(key: str) -> bool:
        return key not in given_keys and not key.startswith(_EXPERIMENT_PREFIXES)

    kept = {key: value for key, value in settings.to_flat_dict().items() if not is_restored(key)}
    restored = {key: value for key, value in stored.to_flat_dict().items() if is_restored(key)}
    return RunSettings.from_flat_dict(kept | restored)
