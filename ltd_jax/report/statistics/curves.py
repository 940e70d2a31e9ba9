"""Accuracy as a function of one factor: gap, length or padding."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ltd_jax.config.schema import DataSettings
from ltd_jax.report.statistics.seed_groups import SeedGroup
from ltd_jax.report.wilson import compute_wilson_bounds

FACTORS = ("gap", "length", "padding")
_MAX_DENSE_POSITION = 1024  # Bounds the size of a first-error curve.
MIN_EXAMPLES_PER_POINT = 30  # A point with fewer is drawn with its interval, and a heatmap omits it.


@dataclass(frozen=True, eq=False)
class Curve:
    """A quantity as a function of x. Accuracies are in percent."""

    values: pd.DataFrame = field(default_factory=pd.DataFrame)  # One row per x, and one column per seed.
    # The 95% bounds "low" and "high" of the mean at each x. None if the points are not proportions.
    bounds: pd.DataFrame | None = None
    sparse_x: pd.Index = field(default_factory=lambda: pd.Index([]))  # Under `MIN_EXAMPLES_PER_POINT`.

    @property
    def mean(self) -> pd.Series:
        return self.values.mean(axis=1)


def get_training_limit(factor: str, data: DataSettings) -> int:
    """Return the maximum value of `factor` in the training set."""
    return getattr(data, f"max_{factor}")


def compute_pooled_curve(group: SeedGroup, factor: str) -> Curve:
    """Return accuracy by `factor` over all test examples, as the paper plots it."""
    return _compute_curve(group.outcomes, factor, "correct")


def compute_isolated_curve(group: SeedGroup, factor: str) -> Curve:
    """Return accuracy by gap at trained lengths, or by length at trained gaps, according to `factor`."""
    other_factor = "length" if factor == "gap" else "gap"
    return _compute_curve(_select_trained_outcomes(group, other_factor), factor, "correct")


def subtract_curves(first: Curve, second: Curve) -> Curve:
    """Return the difference of the means of two accuracy curves, with Newcombe's bounds."""
    difference = first.mean - second.mean
    if first.bounds is None or second.bounds is None:
        return Curve(difference.to_frame())
    low = difference - np.hypot(first.mean - first.bounds["low"], second.bounds["high"] - second.mean)
    high = difference + np.hypot(first.bounds["high"] - first.mean, second.mean - second.bounds["low"])
    return Curve(
        difference.to_frame(), pd.DataFrame({"low": low, "high": high}), first.sparse_x.union(second.sparse_x)
    )


def compute_padding_control_curve(group: SeedGroup) -> Curve:
    """Return accuracy by gap, with the gap's letters beyond the training limit moved to the padding."""
    outcomes = group.outcomes
    if "control_correct" not in outcomes:
        return Curve()
    return _compute_curve(outcomes[outcomes["control_correct"] >= 0], "gap", "control_correct")


def compute_token_accuracy(group: SeedGroup) -> pd.Series:
    """Return the fraction of correct completion tokens in distribution, by seed.

    Only tokens up to the first error count. Later ones depend on whether the model was given the true
    prefix, as a trained run is, or continued from its own error, as in external predictions.
    """
    outcomes = group.outcomes[group.outcomes["region"] == "in"]
    has_error = outcomes["first_error"] >= 0
    token_counts = (outcomes["first_error"] + 1).where(has_error, outcomes["completion_length"])
    error_rate = has_error.groupby(outcomes["seed"]).sum() / token_counts.groupby(outcomes["seed"]).sum()
    return (1 - error_rate).where(group.accuracy["in"].notna())


def predict_exact_match(group: SeedGroup) -> pd.DataFrame:
    """Return the outcomes at trained gaps, with a `predicted` column.

    It holds the probability of an exact match if token errors were independent, at the in-distribution rate.
    """
    outcomes = _select_trained_outcomes(group, "gap")
    token_accuracy = outcomes["seed"].map(compute_token_accuracy(group))
    return outcomes.assign(predicted=token_accuracy ** outcomes["completion_length"])


def compute_predicted_length_curve(group: SeedGroup) -> Curve:
    """Return the mean of `predict_exact_match` by length."""
    return Curve(_compute_curve(predict_exact_match(group), "length", "predicted").values)


def compute_completion_length_curve(group: SeedGroup) -> Curve:
    """Return accuracy at trained gaps by completion length, excluding the closing token."""
    outcomes = _select_trained_outcomes(group, "gap")
    return _compute_curve(outcomes.assign(letters=outcomes["completion_length"] - 1), "letters", "correct")


def compute_first_error_curve(group: SeedGroup) -> Curve:
    """Return the percentage of failures, over all seeds, by the 1-based position of the first wrong token."""
    outcomes = group.outcomes
    error_indices = outcomes.loc[outcomes["first_error"] >= 0, "first_error"]
    percentages = 100 * (error_indices + 1).value_counts(normalize=True)
    if percentages.empty:
        return Curve()
    # A position within a completion that has no first error is a zero, not a missing value.
    positions = np.union1d(percentages.index, outcomes["completion_length"].unique())
    positions = np.union1d(positions, np.arange(1, min(positions[-1], _MAX_DENSE_POSITION)))
    values = percentages.reindex(positions, fill_value=0).to_frame()
    return _make_curve(values, pd.Series(len(error_indices), values.index))


def compute_learning_curve(group: SeedGroup, metric: str) -> Curve:
    """Return the logged `metric` by training step."""
    values_by_seed = {
        record.seed: record.metrics.groupby("step")[metric].last()
        for record in group.records
        if {"step", metric} <= set(record.metrics)
    }
    return Curve(pd.DataFrame(values_by_seed).replace([np.inf, -np.inf], np.nan).dropna(how="all"))


def collect_grid_points(group: SeedGroup) -> pd.DataFrame:
    """Return the non-empty rows of every run's evaluation grid, with a `seed` column."""
    grids = [record.grid.assign(seed=record.seed) for record in group.records if len(record.grid)]
    return pd.concat(grids, ignore_index=True).query("total > 0") if grids else pd.DataFrame()


def select_trained_points(points: pd.DataFrame, factors: list[str], data: DataSettings) -> pd.DataFrame:
    """Restrict each of `factors` in `points` to its training range or, if that is empty, to its minimum."""
    for factor in factors:
        is_trained = points[factor].between(getattr(data, f"min_{factor}"), get_training_limit(factor, data))
        points = points[is_trained if is_trained.any() else points[factor] == points[factor].min()]
    return points


def split_grid_points(group: SeedGroup, factor: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the grid points that form a line along `factor`, and the remaining points.

    In both, the other factors are restricted by `select_trained_points`.
    """
    points = collect_grid_points(group)
    if points.empty:
        return points, points
    fixed_factors = [other for other in FACTORS if other != factor]
    points = select_trained_points(points, fixed_factors, group.data)
    # Merged grids may be ragged. Averaging different lengths at each gap would distort the curve.
    values = points.groupby(fixed_factors)[factor].agg(frozenset)
    is_on_line = values.map(max(values, key=len).__eq__)[
        pd.MultiIndex.from_frame(points[fixed_factors])
    ].to_numpy()
    return points[is_on_line], points[~is_on_line]


def compute_grid_curve(points: pd.DataFrame, factor: str, column: str = "correct") -> Curve:
    """Return the accuracy of grid `points` by `factor`, from the counts in `column`."""
    if points.empty:
        return Curve()
    sums = points.groupby([factor, "seed"])[[column, "total"]].sum()
    return _make_curve((100 * sums[column] / sums["total"]).unstack(), sums["total"].groupby(factor).min())


def _select_trained_outcomes(group: SeedGroup, factor: str) -> pd.DataFrame:
    return group.outcomes[group.outcomes[factor] <= get_training_limit(factor, group.data)]


def _compute_curve(outcomes: pd.DataFrame, factor: str, column: str) -> Curve:
    """Return the mean of `column` in percent. A point is NaN if any of its examples is."""
    scores = outcomes.groupby([factor, "seed"])[column]
    example_counts = scores.size()
    values = 100 * scores.mean().where(scores.count() == example_counts).unstack()
    return _make_curve(values, example_counts.groupby(factor).min())


def _make_curve(values: pd.DataFrame, example_counts: pd.Series) -> Curve:
    """Seeds share their test examples, so `example_counts` are those of one seed."""
    low, high = compute_wilson_bounds(values.mean(axis=1).to_numpy(), example_counts.to_numpy())
    bounds = pd.DataFrame({"low": low, "high": high}, values.index)
    return Curve(values, bounds, example_counts.index[example_counts < MIN_EXAMPLES_PER_POINT])
