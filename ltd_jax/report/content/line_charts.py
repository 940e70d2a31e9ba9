"""Builds the report's line charts."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ltd_jax.report.content.elements import AXIS_LABELS, Chart, Line, LineStyle, Panel
from ltd_jax.report.content.palette import Palette
from ltd_jax.report.formatting import join_nonempty
from ltd_jax.report.statistics import curves, sweeps
from ltd_jax.report.statistics.comparisons import group_by, group_by_label, group_by_task
from ltd_jax.report.statistics.curves import Curve
from ltd_jax.report.statistics.marks import get_marks
from ltd_jax.report.statistics.seed_groups import SeedGroup, have_equal_budgets
from ltd_jax.workdir import layout

type _CurveFunction = Callable[[SeedGroup], Curve]

_OTHER_FACTOR_PLURAL = {"gap": "lengths", "length": "gaps"}
_CONTROL_LABEL = "same letters in the padding"
# Maps a panel title to the models with and without the component.
_ABLATIONS = {
    "LSTM: with − without attention": ("lstm_attention", "lstm"),
    "Transformer: with − without positions": ("transformer", "transformer_nope"),
}


class LineChartBuilder:
    """Builds charts of `groups`, which must share their data. A chart without data has no panels."""

    def __init__(self, groups: Sequence[SeedGroup], palette: Palette) -> None:
        self._groups = groups
        self._palette = palette
        self._data = groups[0].data

    def build_isolated_chart(self, factor: str) -> Chart:
        """Plot accuracy by gap or length, with the other factor in its training range."""
        return self._build_task_panels(
            partial(curves.compute_isolated_curve, factor=factor),
            name=f"{factor}_at_trained_{_OTHER_FACTOR_PLURAL[factor]}",
            title=f"Accuracy by {factor}",
            caption=f"At the {_OTHER_FACTOR_PLURAL[factor]} of “in” only. {self._describe_lines()}",
            **self._get_x_axis_fields(factor),
        )

    def build_pooled_chart_by_model(self, factor: str) -> Chart:
        """Plot the paper's Figure 1 (`factor` "gap") or Figure 2 ("length")."""
        figure_number = 1 if factor == "gap" else 2
        panels = [
            Panel(
                label + get_marks(groups),
                [self._make_task_line(group, curves.compute_pooled_curve(group, factor)) for group in groups],
            )
            for label, groups in group_by_label(self._groups).items()
        ]
        chart = Chart(
            name=f"figure{figure_number}_{factor}",
            title=f"Figure {figure_number}: accuracy by {factor}, a panel per model",
            caption=f"All test strings, so every point includes unseen {_OTHER_FACTOR_PLURAL[factor]}. "
            f"{self._describe_lines()}",
            panels=panels,
            legend=self._make_task_legend(self._groups),
            **self._get_x_axis_fields(factor),
        )
        return _describe_error_bars(chart)

    def build_pooled_chart_by_task(self, factor: str) -> Chart:
        """Plot the paper's Appendix B.2 for `factor`."""
        return self._build_task_panels(
            partial(curves.compute_pooled_curve, factor=factor),
            name=f"per_task_{factor}",
            title=f"Appendix B.2: accuracy by {factor}, a panel per task",
            caption=f"All test strings. {self._describe_lines()}",
            **self._get_x_axis_fields(factor),
        )

    def build_ablation_chart(self, factor: str) -> Chart:
        """Plot the paper's Figure 3 for `factor`."""

        def compute_difference(pair: tuple[SeedGroup, SeedGroup]) -> Curve:
            return curves.subtract_curves(*(curves.compute_pooled_curve(group, factor) for group in pair))

        panels, plotted_groups = [], []
        for title, models in _ABLATIONS.items():
            pairs_by_variant = group_by(
                sweeps.pair_models(self._groups, *models), lambda pair: pair[0].variant
            )
            for variant, pairs in pairs_by_variant.items():
                groups = [group for pair in pairs for group in pair]
                lines = [self._make_task_line(pair[0], compute_difference(pair)) for pair in pairs]
                caveat = "" if all(map(have_equal_budgets, pairs)) else "unequal budgets"
                panel_title = layout.format_label(title, join_nonempty(variant, caveat)) + get_marks(groups)
                panels.append(Panel(panel_title, lines))
                plotted_groups += groups
        chart = Chart(
            name=f"figure3_{factor}",
            title=f"Figure 3: what attention and positions add, by {factor}",
            caption="The difference of the means over seeds, on all test strings.",
            panels=panels,
            legend=self._make_task_legend(plotted_groups),
            column_count=min(len(panels), 2),
            y_label="Difference (points)",
            y_scale="difference",
            **self._get_x_axis_fields(factor),
        )
        return _describe_error_bars(chart)

    def build_error_rate_chart(self) -> Chart:
        """Plot accuracy by length, with the accuracy that the token error rate predicts."""
        return self._build_task_panels(
            partial(curves.compute_isolated_curve, factor="length"),
            {"predicted from token errors": curves.compute_predicted_length_curve},
            name="length_against_error_rate",
            title="A longer target is also a longer answer",
            caption="Solid: accuracy at the gaps of “in”. Dashed: what it would be if every token failed "
            "independently, at the rate in distribution. That rate counts tokens up to each first error.",
            **self._get_x_axis_fields("length"),
        )

    def build_padding_control_chart(self) -> Chart:
        """Plot accuracy by gap, with the padding control."""
        chart = self._build_task_panels(
            partial(curves.compute_isolated_curve, factor="gap"),
            {_CONTROL_LABEL: curves.compute_padding_control_curve},
            name="gap_against_padding",
            title="A longer gap is also a later position",
            caption="Solid: accuracy at the lengths of “in”. Dashed: the same strings with the gap's extra "
            "letters moved to the padding. Long padding is itself out of distribution.",
            **self._get_x_axis_fields("gap"),
        )
        has_control = any(group.example_counts["control"].any() for group in self._groups)
        return chart if has_control else dataclasses.replace(chart, panels=[])

    def build_completion_length_chart(self) -> Chart:
        """Plot accuracy by completion length."""
        return self._build_task_panels(
            curves.compute_completion_length_curve,
            name="completion_length",
            title="Accuracy by the length of the answer",
            caption=f"At the gaps of “in”. {self._describe_lines(has_limit=False)}",
            x_label="Answer (letters, without the closing 2)",
        )

    def build_first_error_chart(self) -> Chart:
        """Plot the distribution of the first wrong token's position."""
        return self._build_task_panels(
            curves.compute_first_error_curve,
            name="first_error",
            title="Where the first error falls",
            caption="Over every seed's failing test strings. The dotted line is the longest target of “in”.",
            x_label="Position of the first wrong token",
            y_label="Share of failures (%)",
            y_scale="frequency",
            training_limit=self._data.max_length,
        )

    def build_learning_charts(self) -> list[Chart]:
        """Plot validation accuracy and training loss by step."""
        return [
            self._build_task_panels(
                partial(curves.compute_learning_curve, metric=metric),
                name=metric,
                title=title,
                caption="A line per seed.",
                x_label="Step",
                x_scale="steps",
                y_label=y_label,
                y_scale=y_scale,
            )
            for metric, title, y_label, y_scale in (
                ("validation_accuracy", "Validation accuracy", "Exact match (%)", "percent"),
                ("train_loss", "Training loss", "Loss", "loss"),
            )
        ]

    def build_grid_chart(self, factor: str) -> Chart:
        """Plot evaluation-grid accuracy by `factor`, for the groups whose grid has several values of it."""

        points = {group: curves.split_grid_points(group, factor) for group in self._groups}
        lines = [line for line, _ in points.values() if len(line) and line[factor].nunique() > 1]

        def compute_curve(group: SeedGroup, column: str = "correct") -> Curve:
            curve = curves.compute_grid_curve(points[group][0], factor, column)
            return curve if len(curve.values) > 1 else Curve()

        fixed_values = [
            f"{other} {', '.join(map(str, sorted({value for line in lines for value in line[other]})))}"
            for other in curves.FACTORS
            if other != factor
        ]
        caption = f"Only at {' and '.join(fixed_values)}. Log axis. {self._describe_lines()}"
        if any(len(other_points) for _, other_points in points.values()):
            caption += " Hollow markers: cells at other values of those factors."
        return self._build_task_panels(
            compute_curve,
            {_CONTROL_LABEL: partial(compute_curve, column="control_correct")} if factor == "gap" else {},
            lambda group: curves.compute_grid_curve(points[group][1], factor),
            name=f"far_{factor}",
            title=f"Accuracy by {factor}, on the evaluation grid",
            caption=caption,
            x_scale="log",
            **self._get_x_axis_fields(factor),
        )

    def _build_task_panels(
        self,
        compute_curve: _CurveFunction,
        references: dict[str, _CurveFunction] | None = None,
        compute_scatter: _CurveFunction | None = None,
        **chart_fields: Any,
    ) -> Chart:
        """Build a panel per task, with a solid line per model and a dashed line for each of `references`.

        `compute_scatter` gives points that are not joined.
        """
        references = references or {}
        model_styles = self._palette.model_styles
        curves_by_group = {
            group: curve for group in self._groups if not (curve := compute_curve(group)).values.empty
        }
        panels = []
        for task, groups in group_by_task(curves_by_group).items():
            lines = []
            for group in groups:
                style = model_styles[group.label]
                reference_style = dataclasses.replace(style, is_reference=True)
                lines.append(Line(curves_by_group[group], style))
                lines += [Line(compute(group), reference_style) for compute in references.values()]
                if compute_scatter:
                    lines.append(Line(compute_scatter(group), dataclasses.replace(style, is_scatter=True)))
            panels.append(Panel(task + get_marks(groups), lines))
        legend = {
            label + get_marks(groups): model_styles[label]
            for label, groups in group_by_label(curves_by_group).items()
        }
        legend |= dict.fromkeys(references, LineStyle("#555555", is_reference=True))
        chart = Chart(panels=panels, legend=legend, **chart_fields)
        return _describe_error_bars(chart)

    def _make_task_line(self, group: SeedGroup, curve: Curve) -> Line:
        return Line(curve, self._palette.task_styles[group.task])

    def _make_task_legend(self, groups: Sequence[SeedGroup]) -> dict[str, LineStyle]:
        return {
            task + get_marks(task_groups): self._palette.task_styles[task]
            for task, task_groups in group_by_task(groups).items()
        }

    def _get_x_axis_fields(self, factor: str) -> dict[str, Any]:
        return {
            "x_label": AXIS_LABELS[factor],
            "training_limit": curves.get_training_limit(factor, self._data),
        }

    def _describe_lines(self, has_limit: bool = True) -> str:
        caption = "One seed."
        if any(group.seed_count > 1 for group in self._groups):
            caption = "Means over seeds, shaded from the worst seed to the best."
        return f"{caption} Dotted: the end of the “in” range." if has_limit else caption


def _describe_error_bars(chart: Chart) -> Chart:
    if not any(len(line.curve.sparse_x) for panel in chart.panels for line in panel.lines):
        return chart
    note = f"Bars: the 95% interval of a point with under {curves.MIN_EXAMPLES_PER_POINT} strings."
    return dataclasses.replace(chart, caption=f"{chart.caption} {note}")
