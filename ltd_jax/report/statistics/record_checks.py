"""Type checks on run records, which may come from an untrusted workdir."""

from numbers import Integral

import pandas as pd

from ltd_jax.config.schema import REGIONS
from ltd_jax.errors import UserError
from ltd_jax.report.formatting import escape_unprintable, format_list
from ltd_jax.workdir.diagnosis import Diagnosis
from ltd_jax.workdir.records import RunRecord

_OUTCOME_COLUMNS = (
    "padding",
    "gap",
    "length",
    "completion_length",
    "correct",
    "correct_tokens",
    "first_error",
)
_OPTIONAL_OUTCOME_COLUMNS = ("control_correct", "valid_repair", "nonfinite")
_GRID_COLUMNS = ("padding", "gap", "length", "correct", "total", "control_correct")


def check_record(record: RunRecord) -> None:
    """Raise `UserError`, naming the fields, if a field of `record` has the wrong type or range."""
    if invalid_fields := [name for name, is_valid in _validate_fields(record).items() if not is_valid]:
        location = escape_unprintable(record.run_directory or f"The run of {record.label} on {record.task}")
        raise UserError(
            f"{location} has malformed {format_list(invalid_fields)}. Restore it from a copy, or delete it."
        )


def _validate_fields(record: RunRecord) -> dict[str, bool]:
    outcomes, grid = record.outcomes, record.grid
    counts = [count for count in (record.param_count, record.token_count) if count is not None]
    optional_columns = tuple(column for column in _OPTIONAL_OUTCOME_COLUMNS if column in outcomes)
    return {
        "settings": all(map(_is_int64, [record.seed, *record.settings.data.to_dict().values()])),
        "parameters or tokens": all(map(_is_int64, counts)),
        "outcomes": _has_integer_columns(outcomes, _OUTCOME_COLUMNS + optional_columns)
        and "region" in outcomes
        and set(outcomes["region"].unique()) <= set(REGIONS)
        and outcomes["correct"].between(0, 1).all(),
        "grid": grid.empty
        or (_has_integer_columns(grid, _GRID_COLUMNS) and (grid[list(_GRID_COLUMNS)] >= 0).all(axis=None)),
        "diagnosis": record.diagnosis is None or _is_valid_diagnosis(record.diagnosis),
        "environment": isinstance(record.environment, dict),
        "failures": isinstance(record.failures, list)
        and all(isinstance(failure, dict) for failure in record.failures),
        "baselines": isinstance(record.baselines, dict)
        and all(
            isinstance(scores, dict) and all(isinstance(score, int | float) for score in scores.values())
            for scores in record.baselines.values()
        ),
    }


def _is_valid_diagnosis(diagnosis: Diagnosis) -> bool:
    """Check the ranges that the schema, which has checked the types, leaves open."""
    limits = [finding.limit for finding in diagnosis.findings if finding.limit]
    counts = [count for limit in limits for count in (limit.value, limit.trained_max)]
    counts += [count for probe in diagnosis.probes for count in (probe.value, probe.total_count)]
    return (
        all(0 <= percent <= 100 for percent in (diagnosis.accuracy, diagnosis.chance))
        and abs(diagnosis.threshold) <= 100  # It lies below the accuracy, which can be 0.
        and all(count >= 0 and _is_int64(count) for count in counts)
        and all(
            probe.total_count and 0 <= probe.correct_count <= probe.total_count for probe in diagnosis.probes
        )
        and all(
            0 <= index < len(dependency_map.prompt)
            for dependency_map in diagnosis.dependency_maps
            for index in dependency_map.prompt_indices
        )
    )


def _is_int64(value: object) -> bool:
    return isinstance(value, Integral) and abs(int(value)) < 2**63


def _has_integer_columns(frame: pd.DataFrame, columns: tuple[str, ...]) -> bool:
    return all(column in frame and frame[column].dtype.kind in "iub" for column in columns)
