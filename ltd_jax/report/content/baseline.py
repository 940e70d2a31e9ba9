"""Builds the comparison of each model with a baseline."""

import collections
import math
from collections.abc import Sequence

import pandas as pd

from ltd_jax.report.content.elements import EMPTY_CELL, Element, Sentence, Table, TableCell
from ltd_jax.report.formatting import format_count, format_list, format_magnitude, format_signed
from ltd_jax.report.statistics import differences
from ltd_jax.report.statistics.comparisons import group_by_label
from ltd_jax.report.statistics.differences import Difference
from ltd_jax.report.statistics.marks import get_marks
from ltd_jax.report.statistics.seed_groups import SeedGroup
from ltd_jax.report.statistics.verdicts import MIN_SEED_COUNT

_MEASURES = ("in", "gap", "length", "ood")
_CSS_CLASSES = {differences.BETTER: "good", differences.WORSE: "bad"}
_MAX_TOKEN_RATIO = 1.1  # Token counts vary a little between seeds, even at equal budgets.

type _Differences = dict[SeedGroup, dict[str, Difference]]


def build_baseline_comparison(groups: Sequence[SeedGroup], baseline: str) -> list[Element]:
    """Compare each of `groups`, which share their data, with the group labeled `baseline` on its task."""
    baselines = {group.task: group for group in groups if group.label == baseline}
    results = {
        group: {
            measure: differences.compare_groups(group, baselines[group.task], measure)
            for measure in _MEASURES
            if group.has_accuracy(measure) and baselines[group.task].has_accuracy(measure)
        }
        for group in groups
        if group.label != baseline and group.task in baselines
    }
    elements: list[Element] = []
    if results:
        sentences = [
            _describe_model({group: results[group] for group in label_groups}, baselines)
            for label_groups in group_by_label(results).values()
        ]
        elements += [sentences, _build_table(results, baselines, baseline)]
    if missing_tasks := list(dict.fromkeys(group.task for group in groups if group.task not in baselines)):
        elements.append(f"{baseline} has no run on {format_list(missing_tasks)} with these data.")
    return elements or [f"There is no other model to compare with {baseline}."]


def list_mismatches(group: SeedGroup, baseline: SeedGroup) -> dict[str, str]:
    """Map each of budget, depth, parameter count and tuning in which the groups differ to both values."""
    if not (group.is_trained and baseline.is_trained):
        return {"unknown budget and size": "the budget and size of an external model are unknown"}
    mismatches = {}
    token_counts = group.mean_token_count, baseline.mean_token_count
    if group.training_budget != baseline.training_budget:
        mismatches["budget"] = _format_counts(
            group.training_budget, baseline.training_budget, "training strings"
        )
    elif max(token_counts) > _MAX_TOKEN_RATIO * min(token_counts):
        mismatches["budget"] = _format_counts(*token_counts, "tokens")
    if group.layer_count != baseline.layer_count:
        mismatches["depth"] = _format_counts(group.layer_count, baseline.layer_count, "layers")
    if group.param_count != baseline.param_count:
        mismatches["parameter count"] = _format_counts(group.param_count, baseline.param_count, "parameters")
    if group.is_tuned != baseline.is_tuned:
        mismatches["tuning"] = f"{group.tuning_status} against {baseline.tuning_status}"
    return mismatches


def _format_counts(first: float | None, second: float | None, unit: str) -> str:
    texts = [format_magnitude(count) or "unknown" for count in (first, second)]
    if texts[0] == texts[1]:
        texts = [f"{count:,.0f}" for count in (first, second)]
    return f"{texts[0]} against {texts[1]} {unit}"


def _describe_model(results: _Differences, baselines: dict[str, SeedGroup]) -> Sentence:
    groups = list(results)
    clauses = []
    for measure, name in (("in", "in distribution"), ("ood", "out of distribution")):
        verdicts = collections.Counter(
            result[measure].verdict for result in results.values() if measure in result
        )
        counts = [
            verdict if len(groups) == 1 else f"{verdict} on {format_count(verdicts[verdict], 'task')}"
            for verdict in differences.DIFFERENCE_VERDICTS
            if verdict in verdicts
        ]
        if counts:
            clauses.append(f"{name}, {format_list(counts)}")
    predicate = (
        f"against {baselines[groups[0].task].label}: {'; '.join(clauses) or 'no accuracy to compare'}."
    )
    if mismatches := dict.fromkeys(
        name for group in groups for name in list_mismatches(group, baselines[group.task])
    ):
        predicate += f" Not matched: {format_list(mismatches)}."
    if any(difference.is_minimum for result in results.values() for difference in result.values()):
        predicate += f" A verdict needs --config.seeds={MIN_SEED_COUNT} or more."
    return Sentence(groups[0].label, groups[0].label + get_marks(groups), predicate)


def _build_table(results: _Differences, baselines: dict[str, SeedGroup], baseline: str) -> Table:
    rows, values = [], []
    for group, result in results.items():
        mismatches = "; ".join(list_mismatches(group, baselines[group.task]).values())
        cells = [_make_cell(result[measure]) if measure in result else EMPTY_CELL for measure in _MEASURES]
        label = group.label + get_marks([group, baselines[group.task]])
        rows.append(
            [TableCell(group.task), TableCell(label), *cells, TableCell(mismatches, css_class="stub")]
        )
        values += [
            {
                "task": group.task,
                "model": group.label,
                "baseline": baseline,
                "region": measure,
                "difference": difference.interval.estimate,
                "low": difference.interval.low,
                "high": difference.interval.high,
                "interval over": "test strings" if difference.interval.is_binomial else "seeds",
                "verdict": difference.verdict,
                "seeds required": difference.required_seed_count or math.nan,
                "not matched": mismatches,
            }
            for measure, difference in result.items()
        ]
    caption = (
        f"Exact match minus that of {baseline}, in points, with a 95% interval over seeds, not corrected for "
        f"the number of comparisons. Tied is within ±{differences.TIE_MARGIN:.0f}. A verdict needs "
        f"{MIN_SEED_COUNT} seeds of each model; one run of an external model counts as exact. "
        "An open cell gives the seeds per model that would settle it with "
        f"probability {differences.POWER}, if the observed difference and spread are the true ones."
    )
    if any(difference.interval.is_binomial for result in results.values() for difference in result.values()):
        caption += " * Over test strings: it covers these runs, and not other seeds."
    columns = ["task", "model", *_MEASURES, "not matched"]
    frame = pd.DataFrame(values).convert_dtypes()
    return Table("differences", f"Difference from {baseline}", caption, columns, rows, frame)


def _make_cell(difference: Difference) -> TableCell:
    interval, seed_count, verdict = difference.interval, difference.required_seed_count, difference.verdict
    if verdict == differences.OPEN:
        if seed_count is None:
            verdict += ": more strings"
        elif difference.is_minimum:
            verdict += f": {seed_count}+ seeds"
        else:
            is_capped = seed_count > differences.MAX_SEED_COUNT
            verdict += f": {f'over {differences.MAX_SEED_COUNT}' if is_capped else seed_count} seeds"
    estimate = ("+" if round(interval.estimate, 1) > 0 else "") + format_signed(interval.estimate)
    bounds = interval.format_bounds() + ("*" if interval.is_binomial else "")
    return TableCell(
        estimate,
        (bounds, verdict),
        _CSS_CLASSES.get(difference.verdict, ""),
        one_line_text=f"{estimate} ({bounds})",
    )
