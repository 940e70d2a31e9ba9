"""Builds the pandas frames of `Results` and results.csv. Their column names are public."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ltd_jax.report import paper
from ltd_jax.report.formatting import escape_unprintable
from ltd_jax.report.nonfinite import mask_nonfinite
from ltd_jax.report.statistics.seed_groups import LONG_TARGET_MEASURE, REGION_MEASURES, SeedGroup
from ltd_jax.workdir.diagnosis import CAUSES, Finding

_RUN_KEY_COLUMNS = ["task", "model", "seed"]
_NULLABLE_DTYPES = {"parameters": "Int64", "tokens": "Int64"}
_FINDING_DTYPES = {
    "cause": "str",
    "detected": "boolean",
    "limit": "Int64",
    "variant": "str",
    "limit_low": "Int64",
    "limit_high": "Int64",
    "trained_max": "Int64",
    "multiple": "float64",
    "is_lower_bound": "boolean",
    "evidence": "str",
}


def build_region_frame(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Return the content of results.csv: one row per run and region."""
    columns = [*_RUN_KEY_COLUMNS, "region", "correct", "total", "accuracy", "parameters", "status", "tokens"]
    rows = [
        (
            group.task,
            group.full_label,
            record.seed,
            region,
            group.correct_counts.at[record.seed, region],
            group.example_counts.at[record.seed, region],
            group.accuracy.at[record.seed, region],
            record.param_count,
            escape_unprintable(record.status),
            record.token_count,
        )
        for group in groups
        for record in group.records
        for region in REGION_MEASURES
    ]
    return pd.DataFrame(rows, columns=columns).astype(_NULLABLE_DTYPES).round({"accuracy": 4})


def build_run_frame(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Return one row per run, with a column of accuracy for each region."""
    columns = [*_RUN_KEY_COLUMNS, *REGION_MEASURES]
    columns += ["parameters", "tokens", "tuned", "status", "kind", "trivial_rule"]
    rows = [
        (
            group.task,
            group.full_label,
            record.seed,
            *(group.accuracy.at[record.seed, region] for region in REGION_MEASURES),
            record.param_count,
            record.token_count,
            bool(record.tuned),
            escape_unprintable(record.status),
            escape_unprintable(record.kind),
            escape_unprintable(group.trivial_rules.get(record.seed, "")),
        )
        for group in groups
        for record in group.records
    ]
    return pd.DataFrame(rows, columns=columns).astype(_NULLABLE_DTYPES)


def build_example_frame(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Return one row per run and test example."""
    outcomes = {
        (group.task, group.full_label, record.seed): mask_nonfinite(record.outcomes)
        for group in groups
        for record in group.records
    }
    if not outcomes:
        return pd.DataFrame(columns=_RUN_KEY_COLUMNS)
    return pd.concat(outcomes, names=_RUN_KEY_COLUMNS).reset_index(_RUN_KEY_COLUMNS).reset_index(drop=True)


def build_mean_frame(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Return one row per seed group, with the means over its seeds."""
    rows = [
        {
            "task": group.task,
            "model": group.full_label,
            "seeds": group.seed_count,
            **group.mean_accuracy[list(REGION_MEASURES)].to_dict(),
            **_get_optional_columns(group),
            "parameters": group.param_count,
            "tokens": group.mean_token_count,
            "tuned": group.is_tuned,
            "diverged": group.diverged_count,
            "trivial": len(group.trivial_rules),
        }
        for group in groups
    ]
    return pd.DataFrame(rows).round({"tokens": 0}).astype(_NULLABLE_DTYPES) if rows else pd.DataFrame()


def build_diagnosis_frame(groups: Sequence[SeedGroup]) -> pd.DataFrame:
    """Return one row per run and cause. `detected` is missing if the cause was not tested."""
    rows = [
        {"task": group.task, "model": group.full_label, "seed": record.seed, "cause": cause}
        | {"variant": group.variant, "evidence": ""}
        | (_get_finding_columns(record.diagnosis.get_finding(cause)) if record.diagnosis else {})
        for group in groups
        for record in group.records
        for cause in CAUSES
    ]
    return pd.DataFrame(rows, columns=[*_RUN_KEY_COLUMNS, *_FINDING_DTYPES]).astype(_FINDING_DTYPES)


def _get_finding_columns(finding: Finding) -> dict[str, Any]:
    columns: dict[str, Any] = {
        "detected": finding.is_detected,
        "evidence": escape_unprintable(finding.evidence),
    }
    if limit := finding.limit:
        columns |= {
            "limit": limit.value,
            "limit_low": limit.low,
            "limit_high": limit.high,
            "trained_max": limit.trained_max,
            "multiple": round(limit.value / limit.trained_max, 2) if limit.trained_max else None,
            "is_lower_bound": limit.is_lower_bound,
        }
    return columns


def _get_optional_columns(group: SeedGroup) -> dict[str, Any]:
    measures = ["valid in", "valid ood"]
    if paper.has_same_data(group.data):
        measures.insert(0, LONG_TARGET_MEASURE)
    paper_columns = {f"paper {measure}": accuracy for measure, accuracy in group.paper_accuracy.items()}
    return group.mean_accuracy[measures].dropna().to_dict() | paper_columns
