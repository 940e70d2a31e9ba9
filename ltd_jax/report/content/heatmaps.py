"""Builds the report's heatmaps."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from ltd_jax.report.content.elements import AXIS_LABELS, MAX_MODEL_COLUMNS, Chart, Heatmap, Panel
from ltd_jax.report.formatting import format_magnitude
from ltd_jax.report.statistics import curves, sweeps
from ltd_jax.report.statistics.comparisons import group_by_label, group_by_task
from ltd_jax.report.statistics.marks import format_marked_title, get_marks
from ltd_jax.report.statistics.seed_groups import SeedGroup

_MIN_EXAMPLES_PER_BIN = 50
_MAX_BIN_COUNT = 32  # On each side of a training limit.
_SPARSE_NOTE = f"Grey cells have under {curves.MIN_EXAMPLES_PER_POINT} strings."

type _Edges = Float[np.ndarray, " edges"]
type _Bins = tuple[_Edges, _Edges]  # Gap, then length.


def build_gap_length_chart(groups: Sequence[SeedGroup]) -> Chart:
    """Plot test accuracy by gap and length, for each of `groups` that has enough examples."""
    bins_by_task = {task: _choose_bins(task_groups[0]) for task, task_groups in group_by_task(groups).items()}
    heatmaps = {
        group: _build_test_heatmap(group, bins) for group in groups if (bins := bins_by_task[group.task])
    }
    panels, column_count = _arrange_panels(heatmaps)
    return Chart(
        name="gap_by_length",
        title="Accuracy by gap and length",
        caption=f"All seeds together. The box is the “in” range. Each bin holds {_MIN_EXAMPLES_PER_BIN} "
        "test strings or more; grey has none.",
        panels=panels,
        column_count=column_count,
        x_label=AXIS_LABELS["gap"],
        y_label=AXIS_LABELS["length"],
    )


def build_size_length_chart(groups: Sequence[SeedGroup], name: str) -> Chart:
    """Plot accuracy by parameter count and length, for each task and model with several sizes."""
    panels = []
    for variants in sweeps.group_variants(group for group in groups if group.has_accuracy("in")):
        best_variants = [same_size[0] for same_size in sweeps.group_by_param_count(variants).values()]
        if len(best_variants) > 1:
            title = f"{variants[0].model} on {variants[0].task}"
            panels.append(Panel(title, heatmap=_build_size_heatmap(best_variants)))
    return Chart(
        name=name,
        title="Accuracy by parameter count and length",
        caption="At trained gaps. Where a size was trained with several settings, this is its best on "
        f"validation. The dotted line is the training limit. {_SPARSE_NOTE}",
        panels=panels,
        x_label=AXIS_LABELS["length"],
        y_label="Parameters",
        training_limit=groups[0].data.max_length,
    )


def build_grid_chart(groups: Sequence[SeedGroup]) -> Chart:
    """Plot evaluation-grid accuracy by gap and length, for each of `groups` with several of both."""
    return Chart(
        name="far_gap_by_length",
        title="Accuracy by gap and length, on the evaluation grid",
        caption=f"At the grid's paddings within “in”, or else its smallest. The box is the “in” range. "
        f"{_SPARSE_NOTE}",
        panels=[
            Panel(format_marked_title(group), heatmap=heatmap)
            for group in groups
            if (heatmap := _build_grid_heatmap(group))
        ],
        x_label=AXIS_LABELS["gap"],
        y_label=AXIS_LABELS["length"],
    )


def _build_test_heatmap(group: SeedGroup, bins: _Bins) -> Heatmap:
    data, outcomes = group.data, group.outcomes
    example_counts = _compute_histogram(outcomes, bins)
    correct_counts = _compute_histogram(outcomes, bins, outcomes["correct"])
    accuracy = 100 * correct_counts / np.where(example_counts, example_counts, np.nan)
    training_box = (data.min_gap - 0.5, data.min_length - 0.5, data.max_gap + 0.5, data.max_length + 0.5)
    return Heatmap(*bins, accuracy.T, training_box=training_box)


def _build_size_heatmap(groups: Sequence[SeedGroup]) -> Heatmap:
    length_curves = [curves.compute_isolated_curve(group, "length") for group in groups]
    accuracy = pd.DataFrame(
        [curve.mean.mask(curve.mean.index.isin(curve.sparse_x)) for curve in length_curves]
    )
    edges = np.union1d(accuracy.columns - 0.5, accuracy.columns + 0.5)
    return Heatmap(
        edges,
        np.arange(len(groups) + 1) - 0.5,
        accuracy.reindex(columns=(edges[1:] + edges[:-1]) / 2).to_numpy(),
        y_tick_labels=[format_magnitude(group.param_count) + get_marks([group]) for group in groups],
    )


def _build_grid_heatmap(group: SeedGroup) -> Heatmap | None:
    if (points := curves.collect_grid_points(group)).empty:
        return None
    points = curves.select_trained_points(points, ["padding"], group.data)
    sums = points.groupby(["length", "gap"])[["correct", "total"]].sum()
    is_dense = sums["total"] >= curves.MIN_EXAMPLES_PER_POINT * points["seed"].nunique()
    accuracy = (100 * sums["correct"] / sums["total"])[is_dense].unstack()
    if min(accuracy.shape) < 2:
        return None
    right = (accuracy.columns <= group.data.max_gap).sum() - 0.5
    top = (accuracy.index <= group.data.max_length).sum() - 0.5
    return Heatmap(
        np.arange(accuracy.shape[1] + 1) - 0.5,
        np.arange(accuracy.shape[0] + 1) - 0.5,
        accuracy.to_numpy(),
        x_tick_labels=[str(gap) for gap in accuracy.columns],
        y_tick_labels=[str(length) for length in accuracy.index],
        training_box=(-0.5, -0.5, right, top) if min(right, top) > 0 else None,
    )


def _arrange_panels(heatmaps: dict[SeedGroup, Heatmap]) -> tuple[list[Panel], int | None]:
    """Return panels and their column count: tasks by models, or a flat list if that grid would not fit."""
    groups_by_task, groups_by_label = group_by_task(heatmaps), group_by_label(heatmaps)
    column_count = len(groups_by_label)
    if min(len(groups_by_task), column_count) <= 1 or column_count > MAX_MODEL_COLUMNS:
        return [
            Panel(format_marked_title(group), heatmap=heatmap) for group, heatmap in heatmaps.items()
        ], None
    heatmaps_by_name = {(group.task, group.label): heatmap for group, heatmap in heatmaps.items()}
    panels = [
        Panel(
            label + get_marks(label_groups) if row == 0 else "",
            heatmap=heatmaps_by_name.get((task, label)),
            row_title=task + get_marks(task_groups) if column == column_count - 1 else "",
        )
        for row, (task, task_groups) in enumerate(groups_by_task.items())
        for column, (label, label_groups) in enumerate(groups_by_label.items())
    ]
    return panels, column_count


def _choose_bins(group: SeedGroup) -> _Bins | None:
    """Return the finest bins in which each non-empty bin has `_MIN_EXAMPLES_PER_BIN` examples, or None."""
    outcomes = group.first_record.outcomes
    if outcomes.empty:
        return None
    gap_edges, length_edges = (
        _list_candidate_edges(outcomes[factor], curves.get_training_limit(factor, group.data))
        for factor in ("gap", "length")
    )
    points = outcomes.groupby(["gap", "length"]).size().reset_index(name="example_count")
    # Accuracy changes faster with length than with gap, so coarse length bins get a higher cost.
    candidates = sorted(
        itertools.product(gap_edges, length_edges),
        key=lambda bins: len(bins[0]) ** -2.0 + 9 * len(bins[1]) ** -2.0,
    )
    for bins in candidates:
        example_counts = _compute_histogram(points, bins, points["example_count"])
        if example_counts[example_counts > 0].min() >= _MIN_EXAMPLES_PER_BIN:
            return bins
    return None


def _list_candidate_edges(values: pd.Series, training_limit: int) -> list[_Edges]:
    """List the binnings of `values` into near-equal widths that have an edge at `training_limit`."""
    low, high = int(values.min()), int(values.max()) + 1
    boundary = min(max(training_limit + 1, low), high)
    ranges = [(start, stop) for start, stop in ((low, boundary), (boundary, high)) if stop > start]
    max_span = max(stop - start for start, stop in ranges)
    candidates = []
    for width in sorted({math.ceil(max_span / bin_count) for bin_count in range(1, _MAX_BIN_COUNT + 1)}):
        edges = [
            np.linspace(start, stop, max(round((stop - start) / width), 1) + 1) for start, stop in ranges
        ]
        candidates.append(np.unique(np.concatenate(edges).round()) - 0.5)
    return candidates


def _compute_histogram(
    points: pd.DataFrame, bins: _Bins, weights: pd.Series | None = None
) -> Float[np.ndarray, "gaps lengths"]:
    return np.histogram2d(points["gap"], points["length"], bins, weights=weights)[0]
