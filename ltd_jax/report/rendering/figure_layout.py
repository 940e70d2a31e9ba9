"""Computes the geometry of a figure. matplotlib's layout engines would double a report's rendering time."""

import functools
import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import font_manager

from ltd_jax.report.content.elements import Chart
from ltd_jax.report.formatting import apply_display_names, truncate_middle

FONT_FAMILY = "DejaVu Sans"
# All lengths are in inches.
COLUMN_WIDTH, TEXT_WIDTH = 3.25, 6.75  # Of a two-column paper.
_CHAR_WIDTH = 0.062  # At the font size of titles and legends.
_LINE_HEIGHT = 0.135

type _Rectangle = tuple[float, float, float, float]  # Left, bottom, width, height.


class FigureLayout:
    """The positions of a chart's parts, in inches from the bottom left, and the data range of its panels."""

    def __init__(self, chart: Chart) -> None:
        panel_count = len(chart.panels)
        heatmaps = [panel.heatmap for panel in chart.panels if panel.heatmap]
        self.has_heatmap = bool(heatmaps)
        self.has_shared_axes = not any(heatmap.y_tick_labels for heatmap in heatmaps)
        self.column_count = chart.column_count or _choose_column_count(panel_count, self.has_shared_axes)
        row_count = math.ceil(panel_count / self.column_count)

        is_narrow = panel_count == 1 or (self.column_count == 2 and not heatmaps and not chart.column_count)
        self.width = COLUMN_WIDTH if is_narrow else TEXT_WIDTH
        self.left_margin, right_margin = 0.56, (0.9 if heatmaps else 0.14)
        self.x_spacing = 0.16 if self.has_shared_axes else 0.44
        self.inner_width = self.width - self.left_margin - right_margin
        self.panel_width = (self.inner_width + self.x_spacing) / self.column_count - self.x_spacing

        self.panel_height = min(0.72 * self.panel_width, 1.9) if row_count < 3 else 0.66 * self.panel_width
        if is_narrow:
            self.panel_height = max(self.panel_height, 1.15)
        self.titles = [
            fit_text(apply_display_names(panel.title), self.panel_width + self.x_spacing / 2)
            for panel in chart.panels
        ]
        tick_label_height = 0 if self.has_shared_axes else 0.18
        self.y_spacing = _get_title_height(self.titles[self.column_count :]) + tick_label_height
        self.inner_height = row_count * (self.panel_height + self.y_spacing) - self.y_spacing

        self.legend_labels = [
            fit_text(apply_display_names(label), self.width - 0.5, max_lines=1) for label in chart.legend
        ]
        self.legend_column_count = _choose_legend_column_count(self.legend_labels, self.width - 0.1)
        legend_row_count = math.ceil(len(self.legend_labels) / self.legend_column_count)
        self.bottom_margin = 0.44 + (0.15 * legend_row_count + 0.05 if legend_row_count else 0)
        top_margin = _get_title_height(self.titles[: self.column_count])
        self.height = self.bottom_margin + self.inner_height + top_margin

        curves = [line.curve for panel in chart.panels for line in panel.lines if not line.curve.values.empty]
        x_arrays = [curve.values.index for curve in curves] + [heatmap.x_edges for heatmap in heatmaps]
        y_arrays = [curve.values.to_numpy().ravel() for curve in curves] + [
            heatmap.y_edges for heatmap in heatmaps
        ]
        y_arrays += [
            curve.bounds.loc[curve.sparse_x].to_numpy().ravel()
            for curve in curves
            if curve.bounds is not None
        ]
        self.x_values = np.unique(np.concatenate([[], *x_arrays]))
        y_values = np.concatenate([[], *y_arrays])
        self.y_values = y_values[np.isfinite(y_values)] if np.isfinite(y_values).any() else np.zeros(1)

    def get_panel_rectangle(self, index: int) -> _Rectangle:
        """Return the rectangle of the panel at the row-major `index`, in figure coordinates."""
        row, column = divmod(index, self.column_count)
        x = self.left_margin + column * (self.panel_width + self.x_spacing)
        first_row_y = self.bottom_margin + self.inner_height - self.panel_height
        y = first_row_y - row * (self.panel_height + self.y_spacing)
        return self._to_figure_coordinates(x, y, self.panel_width, self.panel_height)

    def get_colorbar_rectangle(self) -> _Rectangle:
        """Return the rectangle of the colorbar, in figure coordinates."""
        height = min(self.inner_height, 2.0)
        y = self.bottom_margin + (self.inner_height - height) / 2
        return self._to_figure_coordinates(self.width - 0.58, y, 0.1, height)

    def _to_figure_coordinates(self, x: float, y: float, width: float, height: float) -> _Rectangle:
        return x / self.width, y / self.height, width / self.width, height / self.height


def fit_text(text: str, width_inches: float, max_lines: int = 3) -> str:
    """Wrap `text` to `width_inches`, truncate it to about `max_lines`, and escape missing glyphs."""
    text = "".join(char if ord(char) in _load_font_code_points() else ascii(char)[1:-1] for char in text)
    line_length = max(int(width_inches / _CHAR_WIDTH), 8)
    return textwrap.fill(truncate_middle(text, line_length * max_lines), line_length)


def _choose_column_count(panel_count: int, has_shared_axes: bool) -> int:
    if panel_count == 4:
        return 2
    return min(panel_count, 3) if panel_count <= 15 or not has_shared_axes else 5


def _choose_legend_column_count(labels: Sequence[str], max_width: float) -> int:
    for row_count in range(1, len(labels) + 1):
        columns = [labels[start : start + row_count] for start in range(0, len(labels), row_count)]
        if sum(0.36 + _CHAR_WIDTH * max(map(len, column)) for column in columns) <= max_width:
            return len(columns)
    return 1


def _get_title_height(titles: Sequence[str]) -> float:
    return 0.1 + _LINE_HEIGHT * max((len(title.splitlines()) for title in titles), default=0)


@functools.cache
def _load_font_code_points() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(FONT_FAMILY)).get_charmap())
