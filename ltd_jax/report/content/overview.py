"""Builds what `Results` shows in a terminal or a notebook."""

from collections.abc import Sequence

import pandas as pd

from ltd_jax.report.content import next_steps
from ltd_jax.report.content.cause_grid import build_first_screen
from ltd_jax.report.content.elements import Command, Element, Table, TableCell
from ltd_jax.report.content.model_table import build_model_table
from ltd_jax.report.content.sentences import describe_data_ranges
from ltd_jax.report.formatting import format_count, format_magnitude, format_number
from ltd_jax.report.statistics import sweeps
from ltd_jax.report.statistics.comparisons import Comparison, group_by_label, group_by_task, list_all_groups
from ltd_jax.report.statistics.marks import NO_ACCURACY, build_footnotes, get_marks
from ltd_jax.report.statistics.seed_groups import (
    LONG_TARGET_MEASURE,
    REGION_MEASURES,
    SeedGroup,
    compute_mean_accuracy,
    compute_mean_paper_accuracy,
)
from ltd_jax.workdir.diagnosis import CAUSES


def build_overview(comparisons: Sequence[Comparison], baseline: str | None) -> list[Element]:
    """Return, for each of `comparisons`, its first screen, next steps, accuracies and best trials."""
    elements: list[Element] = []
    for comparison in comparisons:
        if comparison.name:
            elements.append(f"[{comparison.name}]")
        if groups := comparison.seed_groups:
            elements += [
                *build_first_screen(groups),
                *_suggest_next_steps(groups),
                _build_accuracy_table(groups),
            ]
        if comparison.trials:
            elements.append(_build_search_table(comparison.trials))
        elements += [describe_data_ranges(comparison), *build_footnotes(list_all_groups([comparison]))]
        if groups and baseline is not None:
            # Imported here because statsmodels takes a second to load.
            from ltd_jax.report.content.baseline import build_baseline_comparison

            elements += [*build_baseline_comparison(groups, baseline), build_model_table(groups)]
    return elements


def _suggest_next_steps(groups: Sequence[SeedGroup]) -> list[Command]:
    """Return the next step for the first run that shows each cause. The page has every run's."""
    runs = [(group, record) for group in sweeps.select_plotted_groups(groups) for record in group.records]
    commands = []
    for cause in CAUSES:
        for group, record in runs:
            if record.diagnosis and (finding := record.diagnosis.get_finding(cause)).is_detected:
                step = next_steps.suggest_next_step(record, finding)
                commands.append(
                    Command(f"Next, for {cause} ({group.label} on {group.task}). {step.text}", step.line)
                )
                break
    return commands


def _build_accuracy_table(groups: Sequence[SeedGroup]) -> Table:
    rows = [
        {"task": group.task, "model": group.label + get_marks([group]), "seeds": str(group.seed_count)}
        | _format_accuracies([group])
        for group in groups
    ]
    task_count = len(group_by_task(groups))
    rows += [
        {"task": "mean", "model": label + get_marks(label_groups)} | _format_accuracies(label_groups)
        for label, label_groups in group_by_label(groups).items()
        if len(label_groups) == task_count > 1
    ]
    captions = []
    if any(group.paper_accuracy for group in groups):
        captions.append("In parentheses: the paper's figure.")
    if any(group.has_accuracy("valid in") for group in groups):
        captions.append("valid: the share of answers that are some valid repair.")
    return _build_table("Exact match (%), mean over seeds", " ".join(captions), rows)


def _build_search_table(trials: Sequence[SeedGroup]) -> Table:
    rows = [
        {
            "task": trial.task,
            "model": trial.model + get_marks([trial]),
            "best": trial.variant,
            "validation": format_number(trial.validation_metrics["validation_accuracy"]),
            "parameters": format_magnitude(trial.param_count),
        }
        | {measure: format_number(trial.mean_accuracy[measure]) for measure in REGION_MEASURES}
        for trial in sweeps.select_best_variants(trials)
    ]
    title = f"Exact match (%) of the best of {format_count(len(trials), 'trial')}, chosen on validation"
    return _build_table(title, "", rows)


def _build_table(title: str, caption: str, rows: Sequence[dict[str, str]]) -> Table:
    """Columns without any text are dropped."""
    texts = pd.DataFrame(rows).fillna("")
    texts = texts.loc[:, texts.ne("").any()]
    cells = [list(map(TableCell, row)) for row in texts.itertuples(index=False)]
    return Table("", title, caption, list(texts.columns), cells, texts)


def _format_accuracies(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Format the mean over `groups` in each measure, followed by the paper's in parentheses."""
    texts = {}
    for measure in ("in", LONG_TARGET_MEASURE, *REGION_MEASURES[1:], "valid in", "valid ood"):
        text = format_number(compute_mean_accuracy(groups, measure))
        if measure == LONG_TARGET_MEASURE and not all(group.paper_accuracy for group in groups):
            text = ""
        elif not text and measure in REGION_MEASURES and any(group.has_nonfinite for group in groups):
            text = NO_ACCURACY
        paper_accuracy = compute_mean_paper_accuracy(groups, measure)
        texts[measure] = text if paper_accuracy is None else f"{text} ({paper_accuracy:.2f})"
    return texts
