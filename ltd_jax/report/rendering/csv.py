"""Encodes data frames as CSV."""

from typing import Any

import pandas as pd

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def encode_csv(frame: pd.DataFrame) -> bytes:
    """Encode `frame` as UTF-8 CSV, escaping any text that a spreadsheet would evaluate as a formula."""
    escaped = frame.astype(object).map(_escape_formula).astype(frame.select_dtypes("number").dtypes.to_dict())
    return escaped.rename(columns=_escape_formula).round(8).to_csv(index=False, lineterminator="\n").encode()


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value
