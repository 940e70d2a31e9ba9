"""The result of a benchmark case, and the CSV file that stores results."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from analysis.benchmark.cases import BenchmarkCase


@dataclass(frozen=True)
class BenchmarkResult:
    """The measurements of `case`, or the `error` that prevented them."""

    case: BenchmarkCase
    tokens_per_second: float | None = None
    peak_rate_fraction: float | None = None  # Of peak FLOP/s; for the scan, of peak memory bandwidth.
    idle_fraction: float | None = None
    peak_megabytes: float | None = None
    compile_seconds: float | None = None
    param_count: int | None = None
    steps_per_round: int = 0
    losses: tuple[float, ...] = ()
    note: str = ""
    error: str = ""


# Stored column name -> field name, in file order.
_CASE_COLUMNS = {
    "device": "device",
    "platform": "platform",
    "precision": "precision",
    "model": "model",
    "width": "width",
    "layers": "layers",
    "batch_size": "batch_size",
    "length": "seq_len",
    "runs": "run_count",
    "side": "side",
    "variant": "variant",
}
_RESULT_COLUMNS = {
    "tokens_per_second": "tokens_per_second",
    "limit_share": "peak_rate_fraction",
    "idle_share": "idle_fraction",
    "peak_megabytes": "peak_megabytes",
    "compile_seconds": "compile_seconds",
    "parameters": "param_count",
    "round_size": "steps_per_round",
    "losses": "losses",
    "note": "note",
    "error": "error",
}
_HEADER = [*_CASE_COLUMNS, *_RESULT_COLUMNS]
# Every other column holds JSON.
_TEXT_COLUMNS = {"device", "platform", "precision", "model", "side", "variant", "note", "error"}


def append_result(path: Path, result: BenchmarkResult) -> None:
    """Append `result` to the CSV file at `path`, creating the file if necessary."""
    values = {column: getattr(result.case, field) for column, field in _CASE_COLUMNS.items()}
    values |= {column: getattr(result, field) for column, field in _RESULT_COLUMNS.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(_HEADER)
        writer.writerow(
            value if column in _TEXT_COLUMNS else json.dumps(value) for column, value in values.items()
        )


def read_results(path: Path) -> dict[BenchmarkCase, BenchmarkResult]:
    """Return the latest result of each case in `path`, or an empty dict if `path` does not exist.

    Raises:
        SystemExit: The file has other columns.
    """
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        reader = csv.DictReader(file)
        if reader.fieldnames not in (None, _HEADER):
            raise SystemExit(f"{path} does not have the columns of a benchmark file. Pass a different --out.")
        return {result.case: result for result in map(_parse_row, reader)}


def _parse_row(row: dict[str, str]) -> BenchmarkResult:
    values: dict[str, Any] = {
        column: text if column in _TEXT_COLUMNS else json.loads(text) for column, text in row.items()
    }
    values["losses"] = tuple(values["losses"])
    case = BenchmarkCase(**{field: values[column] for column, field in _CASE_COLUMNS.items()})
    return BenchmarkResult(case, **{field: values[column] for column, field in _RESULT_COLUMNS.items()})
