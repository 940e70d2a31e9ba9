"""Validating a config, and parsing it once into a `StudyConfig`."""

import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
from ml_collections import ConfigDict

from ltd_jax import limits
from ltd_jax.config import keys
from ltd_jax.config.schema import OPTION_PREFIX, ExecutionSettings, RunSettings, SearchSettings
from ltd_jax.errors import UserError


@dataclass(frozen=True)
class StudyConfig:
    """A validated config."""

    tasks: Any  # See `StudySettings`.
    models: Any
    tuned: Any
    seeds: tuple[int, ...]
    # The value of each model option and each of `keys.IDENTITY_KEYS` but the seed. These stay keyed, because
    # planning merges them with tuned and stored settings. A list is a sweep, and None is not set.
    run_values: Mapping[str, Any]
    given_keys: frozenset[str]  # Set by the user, and not by a default or a built-in config.
    execution: ExecutionSettings
    search: SearchSettings

    @property
    def sweep_axes(self) -> dict[str, list[Any]]:
        return {key: value for key, value in sorted(self.run_values.items()) if isinstance(value, list)}


def parse_config(config: ConfigDict | Mapping[str, Any]) -> StudyConfig:
    """Raises a UserError for an unknown key or an invalid value."""
    values = keys.DEFAULTS | keys.flatten_config(config)
    values = {key: validate_value(key, value) for key, value in values.items()}
    if values["model.width"] and values["model.parameters"]:
        raise UserError(
            "Both model.width and model.parameters are set, and each decides the width. Drop one."
        )
    seed = values.pop("seed")
    first_seeds = seed if isinstance(seed, list) else [seed]
    return StudyConfig(
        tasks=values["task"],
        models=values["model.name"],
        tuned=values["tuned"],
        seeds=tuple(sorted({first + offset for first in first_seeds for offset in range(values["seeds"])})),
        run_values={key: value for key, value in values.items() if keys.is_identity_key(key)},
        given_keys=frozenset(keys.get_given_keys(config)),
        execution=ExecutionSettings.from_flat_dict(values),
        search=SearchSettings.from_flat_dict(values),
    )


def validate_value(key: str, value: Any) -> Any:
    """Convert `value` to the type of the setting `key`. A list is a sweep, and is returned as a list.

    Raises:
        UserError: `key` is unknown, or `value` has another type or is out of range.
    """
    keys.check_key(key)
    default = keys.DEFAULTS.get(key)
    if key in keys.TEXT_KEYS or (value is None and default is None):
        return value
    # A model option may itself be a tuple.
    is_list = isinstance(value, list if key.startswith(OPTION_PREFIX) else list | tuple | range)
    if is_list and not value:
        raise UserError(f"{key} is an empty list. Give at least one value.")
    if isinstance(default, tuple):
        return _validate_field(key, tuple(value) if is_list else (value,))
    if not is_list:
        return _validate_field(key, value)
    if not keys.is_identity_key(key):
        raise UserError(
            f"{key} is {value}, but it changes no run's result, so it cannot be swept. Give one value."
        )
    return list(dict.fromkeys(_validate_field(key, item) for item in value))


def validate_data_settings(settings: RunSettings) -> None:
    """Raise a UserError if the data settings contradict each other, or describe too much data."""
    data, values = settings.data, settings.data.to_flat_dict()
    for factor in ("padding", "gap", "length"):
        min_key, max_key, test_key = (f"data.{bound}_{factor}" for bound in ("min", "max", "test"))
        if values[min_key] > values[max_key]:
            raise UserError(
                f"{min_key} is {values[min_key]}, above {max_key}, {values[max_key]}. Change one of them."
            )
        if values.get(test_key, math.inf) <= values[max_key]:
            raise UserError(
                f"{test_key} is {values[test_key]}, but the test set must go beyond {max_key}, "
                f"{values[max_key]}. Raise {test_key}."
            )
    if data.alphabet_size % 2:
        raise UserError(f"data.alphabet_size is {data.alphabet_size}. Make it even: it counts both cases.")
    example_count = data.train_size + data.validation_size + data.test_size
    max_seq_len = data.max_padding + data.test_gap + 2 * data.test_length
    limits.check_limit(
        "The number of strings times their greatest length",
        example_count * max_seq_len,
        limits.MAX_DATA_TOKENS,
        "Lower data.train_size, or the gaps and lengths; ltd-jax evaluate tests far gaps after training.",
    )


def _validate_field(key: str, value: Any) -> Any:
    if key.startswith(OPTION_PREFIX):
        return _validate_option(key, value)
    if value is None:
        raise UserError(f"{key} is None. Give a value.")
    settings_class: Any = keys.SETTINGS_CLASSES[key]
    try:
        settings = _get_type_adapter(settings_class).validate_python({key: value}, context=key)
    except pydantic.ValidationError as error:
        raise error.errors()[0]["ctx"]["error"] from None
    return getattr(settings, settings_class.get_field_names()[key])


@functools.cache
def _get_type_adapter(settings_class: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(settings_class)


def _validate_option(key: str, value: Any) -> Any:
    """An option may be anything that is hashable and survives JSON."""
    if isinstance(value, tuple | list):
        return tuple(_validate_option(key, item) for item in value)
    if limits.is_number(value) and abs(value) < math.inf:
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if value is None or isinstance(value, bool | str):
        return value
    raise UserError(
        f"{key} is {value!r:.80}. It must be a finite number, text, true, false or a tuple of those, "
        "so that it can be stored."
    )
