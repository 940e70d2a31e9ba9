"""Reading and writing each run's `config.json`, and keeping conflicting experiments out of one workdir."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from ltd_jax.config.schema import TEST_KEYS, RunSettings
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.version import VERSION
from ltd_jax.workdir import layout
from ltd_jax.workdir.schema import StoredConfig
from ltd_jax.workdir.signature import Signature

StoredConfigs = Mapping[epath.Path, StoredConfig]  # By run directory.
_Identity = dict[str, Any]  # The values that define a run, by the names that error messages use.

_FIRST_RELEASE = "0.1.0"  # It stored no version.
_CHECKSUM_KEY = "the data's checksum"
# Every format stores these settings. A run that lacks a later setting was trained with its default.
_FORMAT_1_KEYS = {
    "seed",
    *("data.seed", "data.train_size", "data.validation_size", "data.test_size", "data.alphabet_size"),
    *(f"data.{bound}_{factor}" for bound in ("min", "max") for factor in ("padding", "gap", "length")),
    *("data.test_gap", "data.test_length", "model.width", "model.layers", "train.steps", "train.batch_size"),
    *("train.learning_rate", "train.weight_decay", "train.dropout", "train.warmup_share", "train.clip_norm"),
    *("train.loss", "train.validations", "train.buckets", "train.precision"),
}
_RUN_OUTPUT_NAMES = (
    layout.CHECKPOINTS_DIRECTORY,
    layout.SUMMARY_FILE,
    layout.OUTCOMES_FILE,
    layout.WEIGHTS_FILE,
    layout.GRID_FILE,
)


def read_config(run_directory: epath.Path) -> StoredConfig:
    """Parse a run's config, of any format. Raises UserError if it is malformed."""
    path = run_directory / layout.CONFIG_FILE
    content = files.read_json(path)
    with layout.wrap_schema_errors(path):
        signature = content.get("model_signature")
        parsed = {
            "version": content.get("version", _FIRST_RELEASE),
            "settings": _parse_settings(path, content["settings"]),
            "model_signature": Signature.from_json(signature) if signature else None,
        }
        return StoredConfig.from_json(content | parsed)


def _parse_settings(path: epath.Path, stored: dict[str, Any]) -> RunSettings:
    """Like `RunSettings.from_flat_dict`, but an unknown key or a missing required key is an error."""
    settings = RunSettings.from_flat_dict(stored)
    parsed = settings.to_flat_dict()
    if unknown_keys := sorted(stored.keys() - parsed.keys()):
        raise UserError(
            f"{path} has the setting {unknown_keys[0]}, which ltd-jax {VERSION} does not know. "
            "Upgrade ltd-jax, or restore the file from a copy."
        )
    for key in sorted(_FORMAT_1_KEYS | stored.keys()):
        if stored.get(key) is None and parsed[key] is not None:
            raise UserError(f"{path} has no value for the setting {key}. Restore it from a copy.")
    return settings


def read_stored_configs(workdir: epath.Path) -> dict[epath.Path, StoredConfig]:
    """The config of each run that has any output, by run directory. Empty if `workdir` is new."""
    if not (workdir / layout.MARKER_FILE).exists():
        return {}
    run_directories = list_verified_run_directories(workdir)
    configs = files.map_parallel(
        lambda directory: read_config(directory) if _has_output(directory) else None, run_directories
    )
    return {directory: config for directory, config in zip(run_directories, configs, strict=True) if config}


def list_verified_run_directories(path: epath.Path) -> list[epath.Path]:
    """Like `layout.list_run_directories`, but raises UserError for a run that has output and no config."""
    run_directories = layout.list_run_directories(path)
    other_paths = set(files.list_children(path / layout.RUNS_DIRECTORY)) - set(run_directories)
    for directory in sorted(other_paths, key=str):
        if directory.is_dir() and _has_output(directory) and not (directory / layout.CONFIG_FILE).exists():
            raise UserError(
                f"{directory} holds a run's work but no {layout.CONFIG_FILE}, so its settings are unknown. "
                "Restore that file from a copy, or delete the directory to train the run again."
            )
    return run_directories


def _has_output(run_directory: epath.Path) -> bool:
    return any(path.name in _RUN_OUTPUT_NAMES for path in files.list_children(run_directory))


def write_config(run_directory: epath.Path, config: StoredConfig) -> None:
    files.write_json(run_directory / layout.CONFIG_FILE, config.to_json())


def write_signature(run_directory: epath.Path, signature: Signature) -> None:
    """Add `signature` to a stored config. Its other keys, and so its format, stay as they are."""
    path = run_directory / layout.CONFIG_FILE
    files.write_json(path, files.read_json(path) | {"model_signature": signature.to_json()})


def register_configs(
    workdir: epath.Path,
    planned: StoredConfigs,
    verify_code: Callable[[StoredConfigs], None] = lambda stored: None,
) -> None:
    """Write the config of each planned run that has no output yet. The caller holds the lock.

    Args:
        workdir: An open workdir.
        planned: The configs of the runs to add or resume.
        verify_code: Called with the stored configs before any write. It raises to reject them.

    Raises:
        UserError: A planned run conflicts with a stored one.
    """
    stored = read_stored_configs(workdir)
    for directory, config in planned.items():
        if directory in stored:
            old, new = _get_identity(stored[directory]), _get_identity(config)
            _raise_if_conflicting(directory, old, new, _find_differing_keys(old, new))
    planned_identities = _get_representative_identities(planned).values()
    for directory, old in _get_representative_identities(stored).items():
        for new in planned_identities:
            _raise_if_conflicting(directory, old, new, _find_conflicting_keys(old, new))
    verify_code(stored)
    files.map_parallel(
        lambda directory: write_config(directory, planned[directory]),
        [directory for directory in planned if directory not in stored],
    )


def _get_identity(config: StoredConfig) -> _Identity:
    names = {"task": config.task, "model": config.model, "variant": config.variant, "kind": config.kind}
    return names | config.settings.to_flat_dict() | {_CHECKSUM_KEY: config.data_checksum}


def _get_representative_identities(configs: StoredConfigs) -> dict[epath.Path, _Identity]:
    """One per set of runs that have the same conflicts: a model's seeds, or a search's trials."""
    representatives = {
        (config.task, config.model, "" if config.kind == "trial" else config.variant): directory
        for directory, config in configs.items()
    }
    return {directory: _get_identity(configs[directory]) for directory in representatives.values()}


def _find_differing_keys(old: _Identity, new: _Identity) -> list[str]:
    """The checksum covers the test set too, so it is comparable only under equal `TEST_KEYS`."""
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return (
        [key for key in keys if key not in (*TEST_KEYS, _CHECKSUM_KEY)]
        if set(keys) & set(TEST_KEYS)
        else keys
    )


def _find_conflicting_keys(old: _Identity, new: _Identity) -> list[str]:
    """Seeds of one model must agree in all else. Any two runs must agree in the data settings not swept."""
    differing_keys = _find_differing_keys(old, new)
    if not {"task", "model", "variant"} & set(differing_keys):
        return [key for key in differing_keys if key != "seed"]
    if data_keys := [key for key in differing_keys if key.startswith("data.")]:
        return [key for key in data_keys if f"{key}=" not in old["variant"] + new["variant"]]
    return [_CHECKSUM_KEY] if old["task"] == new["task"] and _CHECKSUM_KEY in differing_keys else []


def _raise_if_conflicting(
    run_directory: epath.Path, old: _Identity, new: _Identity, conflicting_keys: Sequence[str]
) -> None:
    if not conflicting_keys:
        return
    key = conflicting_keys[0]
    fix = "undo the edit to the task, or rename it" if key == _CHECKSUM_KEY else "set it back"
    raise UserError(
        f"{run_directory.parent.parent} holds another experiment: {key} is {old.get(key)!r} in its run "
        f"{run_directory.name} and {new.get(key)!r} now. Nothing was changed. "
        f"Give another --workdir, or {fix}."
    )
