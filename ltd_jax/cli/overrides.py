"""Parsing `--config.KEY=VALUE` flags, and deriving the default workdir from them."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from ltd_jax import limits
from ltd_jax.config import keys, loading, parsing
from ltd_jax.errors import UserError
from ltd_jax.runtime import files

_FLAG_PREFIX = "--config."
_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}
# Keys whose values are usually above 1,000, so that any digit grouping is a plausible single number.
_LARGE_KEYS = ("steps", "train_size", "validation_size", "test_size", "parameters", "checkpoint_every")
_GROUPED_DIGITS = re.compile(r"(?<![^,\s])[1-9]\d{0,2}(,\d{3})+(?!\d)")
# The config key that has the same upper limit as each axis of `ltd-jax evaluate`.
_GRID_AXIS_KEYS = {"gaps": "data.test_gap", "lengths": "data.test_length", "paddings": "data.max_padding"}


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """The value of each key that `arguments` set. Raises a UserError for any other argument."""
    overrides: dict[str, Any] = {}
    remaining_arguments = list(arguments)
    while remaining_arguments:
        flag, separator, text = remaining_arguments.pop(0).partition("=")
        if not flag.startswith(_FLAG_PREFIX):
            raise UserError(
                f"Unexpected argument {flag!r}. Write settings as --config.KEY=VALUE, such as "
                "--config.train.steps=1000, and lists with commas and no spaces. "
                "--help lists the other flags."
            )
        if not separator:
            if not remaining_arguments or remaining_arguments[0].startswith("--"):
                raise UserError(f"{flag} has no value. Write {flag}=VALUE.")
            text = remaining_arguments.pop(0)
        key = flag.removeprefix(_FLAG_PREFIX).replace("-", "_")
        value = text if key in keys.TEXT_KEYS else _parse_value(key, text.strip())
        if overrides.setdefault(key, value) is not value and overrides[key] != value:
            raise UserError(f"{flag} is given twice. Keep one, or list the values with commas to run both.")
    return overrides


def parse_grid_axis(axis: str, text: str | None) -> list[int] | None:
    """The integers of `--gaps`, `--lengths` or `--paddings`."""
    if text is None:
        return None
    parsed = _parse_value(_GRID_AXIS_KEYS[axis], text.strip(), flag=f"--{axis}")
    values = parsed if isinstance(parsed, list | tuple) else [parsed]
    for value in values:
        if not limits.is_number(value) or not value.is_integer():
            raise UserError(f"--{axis}: {value!r} is not an integer. Write a list such as 0,16,256.")
    return [int(value) for value in values]


def build_config(name: str, overrides: dict[str, Any]) -> ConfigDict:
    config = loading.get_config(name)
    for key, value in overrides.items():
        loading.set_value(config, key, value)
    return config


def get_default_workdir(name: str, config: parsing.StudyConfig) -> str:
    """A path named after the config `name`, and each override in `config` that changes a run's result."""
    base_values, values = (
        {**parsed.run_values, "tuned": parsed.tuned}
        for parsed in (parsing.parse_config(loading.get_config(name)), config)
    )
    components = [loading.locate_config(name)[0].stem]
    for key, value in sorted(values.items()):
        if key not in base_values or value != base_values[key]:
            # The values of a sweep label its runs, so that more can be added later.
            components.append(f"{key}={'sweep' if isinstance(value, list) else value}")
    return f"runs/{files.sanitize_filename('-'.join(components))}"


def _parse_value(key: str, text: str, flag: str | None = None) -> Any:
    if text.startswith(("(", "[", "'", '"')):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            text = text.strip("[]")  # A list of unquoted words.
    if "," not in text:
        return _parse_scalar(text)
    has_decimal_comma = key.startswith("train.") and re.fullmatch(r"0,\d+", text)
    has_thousands = any(_is_plausible_number(key, match) for match in _GROUPED_DIGITS.finditer(text))
    if has_thousands or has_decimal_comma or re.search(r",0\d", text):
        raise UserError(
            f"{flag or key}={text} could be one number or a list. Write each number without commas, "
            "such as 1500 or 0.01, or a list in brackets, such as [1,500]."
        )
    return [_parse_scalar(item.strip()) for item in text.split(",")]


def _is_plausible_number(key: str, match: re.Match[str]) -> bool:
    """Whether grouped digits could be one value of `key`: `1,536` and `8,192` could, `64,128` could not."""
    number, groups = int(match[0].replace(",", "")), [int(group) for group in match[0].split(",")]
    try:
        parsing.validate_value(key, number)
    except UserError:
        return False  # Out of range for `key`, so only the list is valid.
    odd_factor = number // (number & -number)
    is_round = number % 500 == 0 or len(str(number).rstrip("0")) <= 2 or odd_factor < 16
    if is_round or key.endswith(_LARGE_KEYS):
        return True
    items = [_parse_scalar(item.strip()) for item in match.string.split(",")]
    if len(items) > len(groups):  # Within a longer list, only a break in the order suggests a separator.
        return all(type(item) is int for item in items) and items != sorted(items)
    return not all(group % 8 == 0 or group % 10 == 0 or group % 25 == 0 for group in groups)


def _parse_scalar(text: str) -> Any:
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return _KEYWORDS.get(text.lower(), text)
