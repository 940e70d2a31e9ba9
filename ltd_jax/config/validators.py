"""The pydantic validators that `schema` attaches to its fields.

Each receives the config key as its validation context, and raises a UserError that names it.
"""

from collections.abc import Callable
from typing import Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from ltd_jax import limits
from ltd_jax.errors import UserError

_MAX_FLOAT32 = 1e38


def require_integer(minimum: int, maximum: int) -> BeforeValidator:
    return BeforeValidator(lambda value, info: limits.check_integer(info.context, value, minimum, maximum))


def require_choice(*choices: str) -> BeforeValidator:
    """Accept one of `choices` in any letter case."""
    return _require(
        " or ".join(choices), lambda value: str(value).lower() in choices, lambda value: str(value).lower()
    )


def _require(description: str, is_valid: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    def validate(value: Any, info: ValidationInfo) -> Any:
        if not is_valid(value):
            raise UserError(f"{info.context} is {value!r:.80}. It must be {description}.")
        return convert(value)

    return BeforeValidator(validate)


def _require_number(description: str, is_in_range: Callable[[float], bool]) -> BeforeValidator:
    return _require(f"a number {description}", lambda x: limits.is_number(x) and is_in_range(x), float)


def _check_interval(bounds: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise UserError(f"{info.context} is {bounds}. Give the lowest and the highest, such as 1e-3,1e-2.")
    return bounds


BOOLEAN = _require("true or false", lambda value: isinstance(value, bool), bool)
POSITIVE = _require_number("above 0", lambda value: 0 < value < _MAX_FLOAT32)
NON_NEGATIVE = _require_number("of 0 or more", lambda value: 0 <= value < _MAX_FLOAT32)
FRACTION = _require_number("from 0 up to, but not including, 1", lambda value: 0 <= value < 1)
INTERVAL = AfterValidator(_check_interval)
