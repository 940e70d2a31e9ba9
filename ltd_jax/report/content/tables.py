"""Builds the report's tables. The keys of their row dictionaries are the column names of the CSV files."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ltd_jax.report import paper
from ltd_jax.report.content.elements import EMPTY_CELL, Table, TableCell
from ltd_jax.report.content.pivot import get_pivot_fields
from ltd_jax.report.formatting import (
    escape_unprintable,
    format_magnitude,
    format_number,
    format_setting,
    format_signed,
)
from ltd_jax.report.statistics import curves, frames, sweeps
from ltd_jax.report.statistics.claims import ClaimResult, Finding
from ltd_jax.report.statistics.comparisons import group_by_label, group_by_task
from ltd_jax.report.statistics.intervals import Interval, estimate_mean
from ltd_jax.report.statistics.marks import (
    DIVERGED_MARK,
    NO_ACCURACY,
    NONFINITE_MARK,
    TRIVIAL_MARK,
    get_marks,
)
from ltd_jax.report.statistics.seed_groups import (
    LONG_TARGET_MEASURE,
    MIN_SOLVED_ACCURACY,
    REGION_MEASURES,
    SeedGroup,
    compute_mean_accuracy,
    compute_mean_paper_accuracy,
    sort_by_validation,
)
from ltd_jax.report.statistics.verdicts import CONTRADICTED, SUPPORTED, UNDECIDED
from ltd_jax.report.wilson import compute_wilson_bounds

VERDICT_CSS_CLASSES = {SUPPORTED: "good", CONTRADICTED: "bad", UNDECIDED: "unsure"}
_MEAN_ROW_KEY = "\nmean"  # Cannot collide with a task, whose name is printable.
_LONG_TARGET_LABEL = f"T ≥ {paper.MIN_LONG_TARGET_LENGTH}"
_LATEX_CAPTION = (
    "Exact match (%): mean ± standard deviation over seeds, or the accuracy of a single seed. The highest "
    "mean on each task is in bold."
)


def build_table1(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate `in` and `ood` accuracy by task and model, like the paper's Table 1."""
    groups_by_label, groups_by_task = group_by_label(groups), group_by_task(groups)
    measures = ("in", "ood")
    cells = {
        (group.task, group.label): [_make_accuracy_cell(group, measure) for measure in measures]
        for group in groups
    }
    task_headings = {task: TableCell(task) for task in groups_by_task}
    if len(groups_by_task) > 1:
        task_headings[_MEAN_ROW_KEY] = TableCell("mean")
        for label, label_groups in groups_by_label.items():
            if len(label_groups) == len(groups_by_task):
                cells[_MEAN_ROW_KEY, label] = [_make_mean_cell(label_groups, measure) for measure in measures]
    caption = _describe_accuracy_cells(groups)
    if any(group.paper_accuracy for group in groups):
        caption += (
            f" The paper's targets may be longer than ours, so “in” is also given at {_LONG_TARGET_LABEL}."
        )
    for task in task_headings:
        _mark_best_cells([cells[key] for key in cells if key[0] == task])
    return Table(
        "table1",
        "Accuracy in and out of distribution",
        caption,
        values=_build_accuracy_frame(groups, measures),
        latex_caption=_LATEX_CAPTION,
        **get_pivot_fields(
            task_headings, {label: TableCell(label) for label in groups_by_label}, cells, measures
        ),
    )


def build_region_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate each group's accuracy in every region."""
    cells = {group: [_make_accuracy_cell(group, measure) for measure in REGION_MEASURES] for group in groups}
    for task_groups in group_by_task(groups).values():
        _mark_best_cells([cells[group] for group in task_groups])
    rows = [
        [
            TableCell(group.task),
            TableCell(group.label),
            *cells[group],
            TableCell(str(group.layer_count or "-")),
            TableCell(format_magnitude(group.param_count) or "-"),
            TableCell(format_magnitude(group.mean_token_count) or "-"),
            TableCell(str(group.seed_count)),
        ]
        for group in groups
    ]
    columns = ["task", "model", *REGION_MEASURES, "layers", "parameters", "tokens", "seeds"]
    caption = (
        f"{_describe_accuracy_cells(groups)} Compared with “in”, “gap” has a longer gap, “length” a longer "
        "target, and “both” has both; “ood” pools those three."
    )
    values = _build_accuracy_frame(groups, REGION_MEASURES)
    return Table("regions", "The four regions", caption, columns, rows, values, latex_caption=_LATEX_CAPTION)


def build_claim_table(result: ClaimResult) -> Table:
    """Tabulate the findings on one claim."""
    claim = result.claim
    values = [
        {
            "task": finding.task,
            "model": finding.model,
            "verdict": finding.verdict,
            **_get_interval_columns("points", finding.interval),
            "seeds": finding.interval.seed_count if finding.interval else 0,
            "diverged": DIVERGED_MARK in finding.marks,
            "exception": finding.is_exception,
            "note": finding.note,
        }
        for finding in result.findings
    ]
    caption = f"Condition: {claim.condition}."
    if claim.is_existential:
        caption += (
            " A row shows the two models that come closest to a reversal, and the weaker of their leads."
        )
    return Table(
        f"claim{claim.number}",
        f"Claim {claim.number}",
        caption,
        ["task", "model", "verdict", "note", "points", "interval", "seeds"],
        [_make_finding_row(finding) for finding in result.findings],
        pd.DataFrame(values),
        label_column_count=4,
    )


def build_confound_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate `length` and `gap` accuracy, each with the accuracy that its confound predicts."""
    rows = []
    for group in groups:
        outcomes = curves.predict_exact_match(group)
        rows.append(
            {
                **_get_name_columns(group),
                "tokens right, in": 100 * curves.compute_token_accuracy(group).mean(),
                "length, predicted": 100 * outcomes.loc[outcomes["region"] == "length", "predicted"].mean(),
                "length": group.mean_accuracy["length"],
                "gap, in the padding": group.mean_accuracy["control"],
                "gap": group.mean_accuracy["gap"],
            }
        )
    caption = "Percent, means over seeds. Each region follows its control. Tokens count to the first error."
    return _build_flat_table("confounds", "The two confounds in numbers", caption, rows)


def build_baseline_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate the accuracy of each trivial rule on each task."""
    scores_by_rule = {
        (group.task, escape_unprintable(rule)): scores
        for group in groups
        for record in group.records
        for rule, scores in record.baselines.items()
    }
    rows = [
        {"task": task, "rule": rule}
        | {region: float(scores.get(region, "nan")) for region in REGION_MEASURES}
        for (task, rule), scores in scores_by_rule.items()
    ]
    caption = (
        "Exact match (%) of trivial rules on the same strings. A model near one may have learnt only that."
    )
    return _build_flat_table("baselines", "Shortcuts", caption, rows)


def build_repair_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate exact-match and valid-repair accuracy, for the groups whose task records both."""
    columns = {"in": "exact, in", "valid in": "valid, in", "ood": "exact, ood", "valid ood": "valid, ood"}
    rows = [
        _get_name_columns(group) | group.mean_accuracy[list(columns)].rename(columns).to_dict()
        for group in groups
        if group.has_accuracy("valid in")
    ]
    caption = "Percent, means over seeds. An exact match is one particular repair; a valid answer is any."
    return _build_flat_table("valid_repairs", "Valid repairs", caption, rows)


def build_hyperparameter_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate the hyperparameters and validation metrics of each trained group."""
    trained_groups = [group for group in groups if group.is_trained]
    rows = [
        _get_name_columns(group)
        | {"settings": group.tuning_status}
        | _get_training_columns(group, trained_groups)
        for group in trained_groups
    ]
    caption = (
        "What each model was trained with. Validation is the accuracy of the checkpoint that was scored."
    )
    title = "Hyperparameters"
    return _build_flat_table("hyperparameters", title, caption, rows, label_column_count=3)


def build_best_trial_table(trials: Sequence[SeedGroup]) -> Table:
    """Tabulate the best of `trials` for each task and model."""
    rows = [
        _get_name_columns(trial) | _get_training_columns(trial, trials)
        for trial in sweeps.select_best_variants(trials)
    ]
    caption = "Each task and model's best trial, by validation accuracy and then the lower validation loss."
    return _build_flat_table("best_hyperparameters", "The best hyperparameters", caption, rows)


def build_trial_table(trials: Sequence[SeedGroup]) -> Table:
    """Tabulate all `trials`, best first within each task and model."""
    rows = [
        _get_name_columns(trial)
        | _get_training_columns(trial, trials)
        | {f"test {measure}": trial.mean_accuracy[measure] for measure in ("in", "ood")}
        for variants in sweeps.group_variants(trials)
        for trial in sort_by_validation(variants)
    ]
    caption = "Best first on validation. Test scores choose nothing."
    return _build_flat_table("trials", "Every trial", caption, rows)


def build_grid_table(groups: Sequence[SeedGroup]) -> Table:
    """Tabulate every cell of the evaluation grids, with its padding control."""
    rows = []
    for group in groups:
        if (points := curves.collect_grid_points(group)).empty:
            continue
        cells = points.assign(
            accuracy=100 * points["correct"] / points["total"],
            control=100 * points["control_correct"] / points["total"],
        )
        cells = cells.groupby(["padding", "length", "gap"], as_index=False).agg(
            seeds=("seed", "nunique"),
            strings=("total", "min"),
            accuracy=("accuracy", "mean"),
            control=("control", "mean"),
        )
        low, high = compute_wilson_bounds(cells["accuracy"], cells["strings"])
        cells = cells.assign(
            low=low, high=high, control=cells.pop("control").where(cells["gap"] > group.data.max_gap)
        )
        rows += [_get_name_columns(group) | cell for cell in cells.to_dict("records")]
    caption = (
        "Exact match (%), mean over seeds, with its 95% bounds over one seed's strings. The control moves "
        "the gap's letters beyond the “in” range to the padding."
    )
    return _build_flat_table("far_gaps", "Every cell of the grid", caption, rows)


def _build_flat_table(
    name: str, title: str, caption: str, rows: Sequence[dict[str, Any]], label_column_count: int = 2
) -> Table:
    """Build a table with one value per cell. Columns whose values are all missing are dropped."""
    values = pd.DataFrame(rows, dtype=object).dropna(axis=1, how="all")
    cells = [[TableCell(_format_value(column, row.get(column))) for column in values] for row in rows]
    if "model" in values:  # Scripts join the CSV files on this column.
        values["model"] = values["model"].str.rstrip(TRIVIAL_MARK + NONFINITE_MARK)
    headings = [column.split(".")[-1].replace("_", " ") for column in values]
    return Table(name, title, caption, headings, cells, values.convert_dtypes(), label_column_count)


def _format_value(column: str, value: Any) -> str:
    if value is None or value != value:  # Only NaN differs from itself.
        return ""
    if column == "parameters":
        return format_magnitude(value)
    if column == "validation loss" or column.startswith(("model.", "train.")):
        return format_setting(value)
    if isinstance(value, float):
        return format_number(value, decimals=2 if column.startswith("tokens") else 1)
    return str(value)


def _make_finding_row(finding: Finding) -> list[TableCell]:
    verdict_notes = ("the paper's exception: not counted",) if finding.is_exception else ()
    label_cells = [
        TableCell(finding.task),
        TableCell(finding.model + finding.marks),
        TableCell(
            finding.verdict,
            verdict_notes,
            VERDICT_CSS_CLASSES[finding.verdict],
            one_line_text=f"{finding.verdict} (not counted)" if finding.is_exception else "",
        ),
        TableCell(finding.note),
    ]
    if (interval := finding.interval) is None:
        return label_cells + [EMPTY_CELL] * 3
    bounds_cell = TableCell("one seed")
    if interval.seed_count > 1:
        bounds_cell = TableCell(
            interval.format_bounds(), ("over test strings",) if interval.is_binomial else ()
        )
    estimate_cell = TableCell(format_signed(interval.estimate))
    return [*label_cells, estimate_cell, bounds_cell, TableCell(str(interval.seed_count))]


def _make_accuracy_cell(group: SeedGroup, measure: str) -> TableCell:
    if not group.has_accuracy(measure):
        return TableCell(NO_ACCURACY if group.has_nonfinite else "")
    interval, notes = estimate_mean(group.get_sample(measure)), ["one seed"]
    if interval.seed_count > 1:
        solved_count = len(group.get_solved_records(measure))
        notes = [interval.format_bounds(), f"{solved_count}/{interval.seed_count} solve"]
    if measure == "in":
        rules = dict.fromkeys(group.trivial_rules.values())
        notes += [f"matches “{escape_unprintable(rule)}”" for rule in rules]
    return TableCell(
        format_number(interval.estimate) + get_marks([group]),
        (*notes, *_get_paper_notes([group], measure)),
        "good" if interval.estimate >= MIN_SOLVED_ACCURACY else "",
        one_line_text=_format_mean_and_deviation(group.accuracy[measure]) + get_marks([group]),
    )


def _make_mean_cell(groups: Sequence[SeedGroup], measure: str) -> TableCell:
    if not all(group.has_accuracy(measure) for group in groups):
        return EMPTY_CELL
    text = format_number(compute_mean_accuracy(groups, measure)) + get_marks(groups)
    # A mean over tasks has a deviation only if every task has the same seeds.
    seed_means = pd.concat([group.accuracy[measure] for group in groups], axis=1).mean(axis=1, skipna=False)
    one_line_text = "" if seed_means.hasnans else _format_mean_and_deviation(seed_means) + get_marks(groups)
    return TableCell(text, _get_paper_notes(groups, measure), one_line_text=one_line_text)


def _format_mean_and_deviation(accuracies: pd.Series) -> str:
    mean = format_number(accuracies.mean())
    return f"{mean} ± {format_number(accuracies.std())}" if len(accuracies) > 1 else mean


def _mark_best_cells(rows: Sequence[list[TableCell]]) -> None:
    """In each column of `rows`, mark the cells that print the highest accuracy, unless it is the only one."""
    for column in range(len(rows[0]) if rows else 0):
        matches = [(row, re.match(r"[0-9.]+", row[column].text)) for row in rows]
        accuracies = [(row, float(match[0])) for row, match in matches if match]
        for row, accuracy in accuracies:
            if len(accuracies) > 1 and accuracy == max(other for _, other in accuracies):
                row[column] = dataclasses.replace(row[column], is_best=True)


def _get_paper_notes(groups: Sequence[SeedGroup], measure: str) -> tuple[str, ...]:
    notes = []
    if (paper_accuracy := compute_mean_paper_accuracy(groups, measure)) is not None:
        notes.append(f"paper {paper_accuracy:.2f}")
    if measure == "in" and all(group.paper_accuracy for group in groups):
        long_target_accuracy = compute_mean_accuracy(groups, LONG_TARGET_MEASURE)
        notes.append(f"{_LONG_TARGET_LABEL}: {format_number(long_target_accuracy)}")
    return tuple(notes)


def _describe_accuracy_cells(groups: Sequence[SeedGroup]) -> str:
    threshold_note = f"{MIN_SOLVED_ACCURACY:.0f}% or more counts as solved."
    if all(group.seed_count == 1 for group in groups):
        return f"Exact match (%). {threshold_note}"
    return (
        "Exact match (%): the mean over seeds, and its 95% interval (over test strings where the seeds agree "
        f"exactly). {threshold_note}"
    )


def _get_name_columns(group: SeedGroup) -> dict[str, Any]:
    return {"task": group.task, "model": group.label + get_marks([group])}


def _get_training_columns(group: SeedGroup, peers: Sequence[SeedGroup]) -> dict[str, Any]:
    return {
        "validation": group.validation_metrics["validation_accuracy"],
        "validation loss": group.validation_metrics["validation_loss"],
        "parameters": group.param_count,
        **{escape_unprintable(key): value for key, value in sweeps.get_hyperparameters(group, peers).items()},
    }


def _get_interval_columns(name: str, interval: Interval | None) -> dict[str, float | None]:
    values = (interval.estimate, interval.low, interval.high) if interval else (None, None, None)
    return dict(zip((name, f"{name} low", f"{name} high"), values, strict=True))


def _build_accuracy_frame(groups: Sequence[SeedGroup], measures: Sequence[str]) -> pd.DataFrame:
    """Return the mean frame of `groups`, with the bounds and solved-seed count of each of `measures`."""
    rows = []
    for group in groups:
        row: dict[str, float | None] = {}
        for measure in measures:
            has_interval = group.has_accuracy(measure) and group.seed_count > 1
            interval = estimate_mean(group.get_sample(measure)) if has_interval else None
            row[f"{measure} low"] = interval.low if interval else None
            row[f"{measure} high"] = interval.high if interval else None
            row[f"{measure} solved"] = len(group.get_solved_records(measure))
        rows.append(row)
    return frames.build_mean_frame(groups).join(pd.DataFrame(rows))
