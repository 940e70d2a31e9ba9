"""Formats numbers and user-supplied names as printable text."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

_DISPLAY_NAMES = {
    "lstm": "LSTM",
    "lstm_attention": "LSTM + attention",
    "transformer": "Transformer",
    "transformer_nope": "Transformer (NoPE)",
    "mamba": "Mamba",
    "pointer": "Pointer",
    "mamba2": "Mamba-2",
    "gla": "GLA",
    "gated_deltanet": "Gated DeltaNet",
    "hybrid": "Hybrid",
}
_MODEL_NAME_PATTERN = re.compile(rf"(?<!\S)({'|'.join(_DISPLAY_NAMES)})(?![^\s†‡§])")


def apply_display_names(text: str) -> str:
    """Replace each word of `text` that names a built-in model with the name that a paper would print."""
    return _MODEL_NAME_PATTERN.sub(lambda match: _DISPLAY_NAMES[match[1]], text)


def escape_unprintable(value: Any) -> str:
    """Return `str(value)` without characters that could control a terminal or fail to encode."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def format_number(value: float, decimals: int = 1) -> str:
    """Format `value` in fixed point. NaN gives an empty string, and zero has no sign."""
    return "" if math.isnan(value) else f"{value:z.{decimals}f}"


def format_signed(value: float) -> str:
    """Format `value` like `format_number`, with a Unicode minus sign."""
    return format_number(value).replace("-", "−")


def format_setting(value: Any) -> str:
    """Format a config value, with floats rounded to three significant digits."""
    if isinstance(value, bool):
        return str(value).lower()  # The spelling of command-line flags.
    return f"{value:.3g}" if isinstance(value, float) else escape_unprintable(value)


def format_magnitude(count: float | None) -> str:
    """Format `count` with a unit suffix: 1234567 gives "1.23M". None and NaN give an empty string."""
    if count is None or pd.isna(count):
        return ""
    rounded = float(f"{count:.3g}")
    scales = ((1e9, "B"), (1e6, "M"), (1e3, "k"))
    return next((f"{rounded / scale:g}{unit}" for scale, unit in scales if rounded >= scale), f"{rounded:g}")


def format_range(values: Sequence[float], format_value: Callable[[float], str]) -> str:
    """Return "LOW–HIGH" for one or more `values`, or a single value if both format alike."""
    return "–".join(dict.fromkeys(map(format_value, (min(values), max(values)))))


def format_count(count: int, noun: str) -> str:
    """Return "1 run" or "2 runs", for the `noun` "run"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[str]) -> str:
    """Join one or more `items` as "a, b and c"."""
    *leading, last = items
    return f"{', '.join(leading)} and {last}" if leading else last


def join_nonempty(*parts: str) -> str:
    """Join the non-empty `parts` with commas."""
    return ", ".join(filter(None, parts))


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length`, keeping both ends: labels with one prefix differ in their suffix."""
    half_length = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:half_length]}…{text[-half_length:]}"
