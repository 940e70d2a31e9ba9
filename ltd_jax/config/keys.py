"""The dotted keys of a config: which exist, their defaults, and which the user set."""

from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from ltd_jax.config import schema
from ltd_jax.config.schema import OPTION_PREFIX
from ltd_jax.errors import make_unknown_name_error

# The class that declares each key.
SETTINGS_CLASSES: dict[str, type[schema.Settings]] = {
    key: settings_class
    for settings_class in (
        *(schema.StudySettings, schema.RunSettings, schema.DataSettings, schema.ModelSettings),
        *(schema.TrainSettings, schema.ExecutionSettings, schema.SearchSettings),
    )
    for key in settings_class.get_field_names()
}
DEFAULTS: dict[str, Any] = {
    key: None if key in schema.TUNABLE_KEYS else getattr(owner, owner.get_field_names()[key])
    for key, owner in SETTINGS_CLASSES.items()
}
# With the model options, these determine a run's result. Each may hold a list to sweep over.
IDENTITY_KEYS = (*schema.RunSettings().to_flat_dict(), "model.parameters")
# Names and paths, in which a comma or a digit is text.
TEXT_KEYS = ("task", "model.name", "tuned", "data.tfds_dir")


class TrackedConfig(ConfigDict):
    """A ConfigDict that records which keys still have their built-in value, never assigned by the user."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        vars(self).get("_builtin_keys", set()).discard(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "_builtin_keys", set(state.get("_builtin_keys", ())))


def is_identity_key(key: str) -> bool:
    return key in IDENTITY_KEYS or key.startswith(OPTION_PREFIX)


def check_key(key: str) -> None:
    """Raise a UserError that lists the nearest keys, unless `key` is a setting or a model option."""
    if key in DEFAULTS or (key.startswith(OPTION_PREFIX) and key.removeprefix(OPTION_PREFIX).isidentifier()):
        return
    prefixes = key.rpartition(".")[0] + ".", f"{key}."
    related_keys = [known for known in DEFAULTS if known.startswith(prefixes) or known.endswith(f".{key}")]
    hint = "A model's own options go under model.options."
    raise make_unknown_name_error("config key", key, related_keys or DEFAULTS, hint)


def flatten_config(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in config.items():
        is_section = isinstance(value, ConfigDict | Mapping)
        values |= flatten_config(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return values


def get_given_keys(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> set[str]:
    """The keys that the user set. The others come from a default or a built-in config."""
    builtin_keys = vars(config).get("_builtin_keys", ()) if isinstance(config, TrackedConfig) else ()
    given_keys: set[str] = set()
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            given_keys |= get_given_keys(value, f"{prefix}{key}.")
        elif key not in builtin_keys:
            given_keys.add(prefix + key)
    return given_keys


def set_given_keys(config: ConfigDict, given_keys: Collection[str], prefix: str = "") -> None:
    """Record that the user set exactly `given_keys` of a `TrackedConfig`."""
    vars(config)["_builtin_keys"] = {key for key in config if prefix + key not in given_keys}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            set_given_keys(value, given_keys, f"{prefix}{key}.")
