"""Files of tuned settings. A search writes one, and any config can name one in `tuned`."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from ltd_jax.config.loading import get_builtin_config_directory
from ltd_jax.config.parsing import validate_value
from ltd_jax.config.schema import OPTION_PREFIX, TEST_KEYS, TUNABLE_KEYS, RunSettings
from ltd_jax.errors import UserError, make_unknown_name_error
from ltd_jax.models import MODELS, signing
from ltd_jax.models.registry import ModelSpec
from ltd_jax.runtime import files
from ltd_jax.tasks.registry import TASKS
from ltd_jax.workdir import layout
from ltd_jax.workdir.signature import Signature

Values = dict[str, Any]  # By config key.

# Settings stay tuned for another sample of the same data, and for another test set.
_NON_CONDITION_KEYS = ("seed", "data.seed", "data.validation_size", "train.precision", *TEST_KEYS)


def get_conditions(settings: RunSettings) -> Values:
    """The data and the training budget under which a search ran."""
    return {
        key: value
        for key, value in settings.to_flat_dict().items()
        if key not in (*_NON_CONDITION_KEYS, *TUNABLE_KEYS) and not key.startswith("model.")
    }


@dataclass(frozen=True)
class TunedSettings:
    """`default` applies to every model. Each of `models` has "settings", and overrides under "tasks"."""

    default: Values = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)
    conditions: Values | None = None  # None if no search chose the settings.
    is_built_in: bool = False

    def get_values(self, model_name: str, task_name: str) -> Values:
        entry = self._get_entry(self.models, "model", model_name)
        task_values = self._get_entry(entry.get("tasks", {}), "task", task_name)
        return self.default | entry.get("settings", {}) | task_values

    def is_tuned_for(self, model_spec: ModelSpec, task_name: str, settings: RunSettings) -> bool:
        """Whether a search chose exactly `settings`, for this model and task, under the same conditions."""
        entry, conditions = self.models.get(model_spec.name, {}), get_conditions(settings)
        if task_name not in entry.get("tasks", {}) or conditions != self.conditions:
            return False
        chosen = RunSettings.from_flat_dict(conditions | self.get_values(model_spec.name, task_name))
        values, chosen_values = settings.to_flat_dict(), chosen.to_flat_dict()
        if settings.model != chosen.model or any(values[key] != chosen_values[key] for key in TUNABLE_KEYS):
            return False
        if model_spec.is_built_in or not entry.get("signature"):
            return model_spec.is_built_in
        # Settings chosen before a user's model was edited still apply, but are not tuned for it.
        with layout.wrap_schema_errors(epath.Path(layout.TUNED_FILE)):
            signature = Signature.from_json(entry["signature"])
        return signing.matches_signature(model_spec, signature)

    def _get_entry(self, entries: dict[str, Any], kind: str, name: str) -> dict[str, Any]:
        """The entry for `name`. In a user's own file any letter case matches, and a typo is an error."""
        if name in entries or self.conditions or self.is_built_in:
            return entries.get(name, {})
        keys_by_folded = {key.casefold(): key for key in entries}
        if name.casefold() in keys_by_folded:
            return entries[keys_by_folded[name.casefold()]]
        custom_names = keys_by_folded.keys() - set(MODELS if kind == "model" else TASKS)
        if matches := difflib.get_close_matches(name.casefold(), custom_names, cutoff=0.75):
            raise UserError(
                f"The tuned settings name the {kind} {keys_by_folded[matches[0]]!r}, and not {name!r}. "
                f"Correct the spelling, or add an empty entry for {name!r} if they are different {kind}s."
            )
        return {}


def load_tuned_settings(name: Any) -> TunedSettings:
    """Load a built-in name, a file, a search's workdir, or "none". Raises a UserError if it is malformed."""
    if not name or str(name).lower() == "none":
        return TunedSettings()
    builtin_paths = {path.stem: path for path in sorted(get_builtin_config_directory().glob("tuned/*.json"))}
    path = files.resolve_path(builtin_paths.get(str(name), str(name)))
    path = path / layout.TUNED_FILE if path.is_dir() else path
    if not path.exists():
        hint = f"Or give a search's {layout.TUNED_FILE}."
        raise make_unknown_name_error("tuned settings", str(name), [*builtin_paths, "none"], hint)
    content = _validate_object(
        path, "the top level", files.read_json(path), ("default", "models", "conditions")
    )
    models = {
        model_name: _validate_model_entry(path, f"models.{model_name}", entry)
        for model_name, entry in _validate_object(path, "models", content.get("models", {})).items()
    }
    with layout.wrap_schema_errors(path):
        # A condition that the file predates had its default value.
        stored = content.get("conditions")
        conditions = stored and get_conditions(RunSettings.from_flat_dict(stored))
    default = _validate_values(path, "default", content.get("default", {}))
    return TunedSettings(default, models, conditions, is_built_in=str(name) in builtin_paths)


def _validate_model_entry(path: epath.Path, location: str, entry: Any) -> dict[str, Any]:
    entry = _validate_object(path, location, entry, ("settings", "tasks", "trials", "signature", "source"))
    tasks = _validate_object(path, f"{location}.tasks", entry.get("tasks", {}))
    return entry | {
        "settings": _validate_values(path, f"{location}.settings", entry.get("settings", {})),
        "tasks": {task: _validate_values(path, f"{location}.tasks.{task}", tasks[task]) for task in tasks},
    }


def _validate_object(
    path: epath.Path, location: str, value: Any, keys: tuple[str, ...] = ()
) -> dict[str, Any]:
    """`value`, if it is a JSON object. With `keys`, it may have only those, in any letter case."""
    hint = "docs/search.md has an example."
    if not isinstance(value, dict):
        raise UserError(f"{path}: {location} is {value!r:.60}, and must be a JSON object. {hint}")
    if not keys:
        return value
    for key in value:
        if key.lower() not in keys:
            raise make_unknown_name_error(f"key in {path}, at {location}:", key, keys, hint)
    return {key.lower(): item for key, item in value.items()}


def _validate_values(path: epath.Path, location: str, values: Any) -> Values:
    validated = {}
    for key, value in _validate_object(path, location, values).items():
        if key not in TUNABLE_KEYS and not key.startswith(OPTION_PREFIX):
            raise UserError(
                f"{path} sets {key} at {location}. It may set model options and {', '.join(TUNABLE_KEYS)}."
            )
        validated[key] = validate_value(key, tuple(value) if isinstance(value, list) else value)
        if isinstance(validated[key], list):
            raise UserError(f"{path} gives a list for {key}. Give one value; sweeps belong in the config.")
    return validated
