"""Renders charts as PNG and PDF. It avoids pyplot, so a notebook's figures and settings are unaffected."""

import contextlib
import functools
import io
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from ltd_jax.report.content.elements import Chart, Heatmap, Line, LineStyle
from ltd_jax.report.formatting import format_magnitude
from ltd_jax.report.rendering.figure_layout import FONT_FAMILY, FigureLayout, fit_text

_MIN_DPI, _MIN_PNG_WIDTH = 200, 900  # The width is in pixels.
_MAX_LOSS_RANGE = 5.0  # In nats. Without a cap, one diverged loss would flatten the other curves.
_COLORMAP = "magma"
_TRAINING_RANGE_COLOR = "#1592E6"  # Visible against both ends of the colormap.
_TICK_PARAMS = {"labelsize": 7, "color": "#555555", "major.size": 2, "major.width": 0.6, "major.pad": 2}
_RC_PARAMS: dict[Any, Any] = {
    "font.family": FONT_FAMILY,
    "font.size": 7.5,
    "pdf.fonttype": 42,  # Many venues reject Type 3 fonts.
    "text.parse_math": False,  # A $ in a user-supplied name is literal.
    "axes.linewidth": 0.6,
    "axes.edgecolor": "#555555",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "axes.titley": 1.0,
    "axes.titlepad": 3.5,
    "axes.axisbelow": True,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.5,
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in _TICK_PARAMS.items()},
}


@dataclass(frozen=True)
class RenderedChart:
    png: bytes
    pdf: bytes
    size_inches: tuple[float, float]


def render_chart(chart: Chart) -> RenderedChart:
    """Render `chart`. The bytes are deterministic, and independent of the caller's matplotlib settings."""
    with _use_report_style():
        figure, png, pdf = draw_figure(chart), io.BytesIO(), io.BytesIO()
        figure.savefig(
            png,
            format="png",
            dpi=max(_MIN_DPI, _MIN_PNG_WIDTH // figure.get_figwidth()),
            metadata={"Software": None},
        )
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedChart(png.getvalue(), pdf.getvalue(), (figure.get_figwidth(), figure.get_figheight()))


def draw_figure(chart: Chart) -> Figure:
    """Draw `chart`, which must have at least one panel, on a new figure."""
    layout = FigureLayout(chart)
    figure = Figure(figsize=(layout.width, layout.height))
    for index in range(len(chart.panels)):
        _draw_panel(figure.add_axes(layout.get_panel_rectangle(index)), chart, index, layout)
    add_label = functools.partial(
        figure.text, transform=figure.dpi_scale_trans, ha="center", va="center", size=8
    )
    add_label(layout.left_margin + layout.inner_width / 2, layout.bottom_margin - 0.29, chart.x_label)
    add_label(0.1, layout.bottom_margin + layout.inner_height / 2, chart.y_label, rotation=90)
    if layout.has_heatmap:
        _draw_colorbar(figure, layout)
    else:
        _draw_legend(figure, chart, layout)
    return figure


@contextlib.contextmanager
def _use_report_style() -> Iterator[None]:
    """Apply `_RC_PARAMS` over matplotlib's defaults, and silence fontTools, which logs every font table."""
    preserved_keys = ("backend", "backend_fallback", "interactive")
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key not in preserved_keys}
    logger = logging.getLogger("fontTools")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with matplotlib.rc_context(defaults | _RC_PARAMS):
            yield
    finally:
        logger.setLevel(previous_level)


def _draw_panel(axes: Axes, chart: Chart, index: int, layout: FigureLayout) -> None:
    panel = chart.panels[index]
    axes.set_title(layout.titles[index])
    if panel.row_title:
        row_title = fit_text(panel.row_title, layout.panel_height, max_lines=1)
        x = 1 + 0.03 / layout.panel_width
        axes.text(x, 0.5, row_title, transform=axes.transAxes, rotation=-90, va="center", size=8)
    if panel.heatmap:
        _draw_heatmap(axes, panel.heatmap, layout)
    elif panel.lines:
        _draw_lines(axes, panel.lines, chart, layout)
    else:
        axes.set_axis_off()
    if chart.training_limit is not None:
        # On a heatmap, the line follows the right edge of the last trained bin.
        offset, color = (0.5, _TRAINING_RANGE_COLOR) if panel.heatmap else (0.0, "#333333")
        axes.axvline(chart.training_limit + offset, color=color, linestyle=":", linewidth=0.9)
    if layout.has_shared_axes:
        is_last_in_column = index + layout.column_count >= len(chart.panels)
        axes.tick_params(labelleft=index % layout.column_count == 0, labelbottom=is_last_in_column)


def _draw_lines(axes: Axes, lines: Sequence[Line], chart: Chart, layout: FigureLayout) -> None:
    for line in lines:
        values = line.curve.values
        if chart.x_scale == "steps":
            options = _get_plot_options(line.style, marker_size=3, line_width=0.8)
            for _, seed_values in values.dropna(axis=1, how="all").items():
                logged_values = seed_values.dropna()
                axes.plot(logged_values.index, logged_values.to_numpy(), markevery=[-1], **options)
        elif not values.empty:
            x, y_by_seed = values.index.to_numpy(), np.ma.masked_invalid(values.to_numpy())
            if y_by_seed.shape[1] > 1 and not (line.style.is_reference or line.style.is_scatter):
                low, high = y_by_seed.min(axis=1), y_by_seed.max(axis=1)
                axes.fill_between(x, low, high, color=line.style.color, alpha=0.18, linewidth=0)
            is_crowded = len(layout.x_values) > 10 * layout.panel_width
            axes.plot(x, y_by_seed.mean(axis=1), **_get_plot_options(line.style, 2.3 if is_crowded else 3.3))
            if line.curve.bounds is not None and len(line.curve.sparse_x):
                bounds = line.curve.bounds.loc[line.curve.sparse_x].dropna()
                axes.vlines(
                    bounds.index, bounds["low"], bounds["high"], line.style.color, linewidth=0.6, alpha=0.6
                )
    _configure_x_axis(axes, chart, layout)
    _configure_y_axis(axes, chart, layout)
    axes.yaxis.grid(True)


def _get_plot_options(style: LineStyle, marker_size: float, line_width: float = 1.0) -> dict[str, Any]:
    if style.is_reference:
        return {"color": style.color, "linestyle": (0, (3, 1.6)), "linewidth": 0.9}
    if style.is_scatter:
        return {
            "color": style.color,
            "linestyle": "",
            "marker": style.marker,
            "markersize": 4.5,
            "fillstyle": "none",
        }
    marker_options = {"marker": style.marker, "markersize": marker_size, "markeredgewidth": 0}
    return {"color": style.color, "linewidth": line_width, "solid_capstyle": "butt", **marker_options}


def _configure_x_axis(axes: Axes, chart: Chart, layout: FigureLayout) -> None:
    low, high = (layout.x_values[0], layout.x_values[-1]) if len(layout.x_values) else (0, 1)
    if chart.x_scale == "log":
        _configure_log_x_axis(axes, low, high, layout)
        return
    low = 0 if chart.x_scale == "steps" else low
    margin = 0.03 * max(high - low, 1)
    axes.set_xlim(low - margin, high + margin)
    if chart.x_scale == "steps":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda step, _: format_magnitude(step))
    else:
        _set_integer_ticks(axes.xaxis, low, high, layout.panel_width / 0.3)


def _configure_log_x_axis(axes: Axes, low: float, high: float, layout: FigureLayout) -> None:
    # The scale is linear below 1, so that it can represent a gap of 0.
    axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    axes.minorticks_off()
    axes.set_xlim(low / 1.3 if low else -0.4, high * 1.3)
    base = 4 if math.log2(max(high, 1) / max(low, 1)) > 6 else 2
    ticks = [base**exponent for exponent in range(32) if low <= base**exponent <= high]
    if len(ticks) <= 1:
        ticks = layout.x_values.astype(int).tolist()
    elif low == 0:
        ticks[0] = 0  # Labels at both 0 and 1 would overlap.
    _set_labeled_ticks(axes.xaxis, ticks, [str(tick) for tick in ticks], layout.panel_width / 0.28)


def _configure_y_axis(axes: Axes, chart: Chart, layout: FigureLayout) -> None:
    low, high = 0.0, 100.0
    if chart.y_scale == "difference":
        high = min(100.0, 20 * math.ceil(max(np.abs(layout.y_values).max(), 1) / 20))
        low = -high
        axes.axhline(0, color="#555555", linewidth=0.6, zorder=1)
    if chart.y_scale in ("percent", "difference"):
        axes.set_yticks(np.linspace(low, high, 5))
    else:
        high = layout.y_values.max()
        if chart.y_scale == "loss":
            low = layout.y_values.min()
            high = min(high, low + _MAX_LOSS_RANGE)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    margin = 0.04 * (high - low) or 1
    axes.set_ylim(low - margin, high + margin)


def _draw_heatmap(axes: Axes, heatmap: Heatmap, layout: FigureLayout) -> None:
    axes.set_facecolor("#C4C4C4")
    axes.spines[:].set_visible(False)
    axes.pcolormesh(
        heatmap.x_edges,
        heatmap.y_edges,
        heatmap.accuracy,
        cmap=_COLORMAP,
        vmin=0,
        vmax=100,
        edgecolors="face",  # Without edges, PDF viewers show seams between the bins.
        linewidth=0.2,
    )
    if heatmap.training_box:
        left, bottom, right, top = heatmap.training_box
        box = Rectangle(
            (left, bottom), right - left, top - bottom, fill=False, color=_TRAINING_RANGE_COLOR, linewidth=1
        )
        axes.add_artist(box).set_clip_on(False)
    x_edges, y_edges = heatmap.x_edges, heatmap.y_edges
    if layout.has_shared_axes:
        x_edges, y_edges = layout.x_values, layout.y_values
    axes.set(xlim=(x_edges.min(), x_edges.max()), ylim=(y_edges.min(), y_edges.max()))
    for axis, labels, edges, max_tick_count in (
        (axes.xaxis, heatmap.x_tick_labels, x_edges, layout.panel_width / 0.28),
        (axes.yaxis, heatmap.y_tick_labels, y_edges, layout.panel_height / 0.13),
    ):
        if labels:
            _set_labeled_ticks(axis, range(len(labels)), labels, max_tick_count)
        else:
            _set_integer_ticks(axis, edges.min(), edges.max(), min(max_tick_count, 7))


def _set_integer_ticks(axis: Axis, low: float, high: float, max_tick_count: float) -> None:
    """Space the ticks by a power of two, so that one falls on each default training limit."""
    stride = 2 ** max(math.ceil(math.log2(max(high - low, 1) / max_tick_count)), 0)
    axis.set_ticks(range(math.ceil(low / stride) * stride, math.floor(high) + 1, stride))


def _set_labeled_ticks(
    axis: Axis, positions: Sequence[float], labels: Sequence[str], max_tick_count: float
) -> None:
    """Subsample `positions` to `max_tick_count`, always keeping the last."""
    stride = max(math.ceil(len(positions) / max_tick_count), 1)
    axis.set_ticks(positions[::-stride], labels[::-stride])


def _draw_legend(figure: Figure, chart: Chart, layout: FigureLayout) -> None:
    handles = [Line2D([], [], **_get_plot_options(style, marker_size=4)) for style in chart.legend.values()]
    # The labels are set afterward, because matplotlib drops an entry whose label starts with an underscore.
    legend = figure.legend(
        handles,
        ["placeholder"] * len(handles),
        loc="lower center",
        ncols=layout.legend_column_count,
        frameon=False,
        borderpad=0,
        handlelength=1.8,
        handletextpad=0.4,
        columnspacing=1.1,
        labelspacing=0.35,
    )
    for text, label in zip(legend.get_texts(), layout.legend_labels, strict=True):
        text.set_text(label)


def _draw_colorbar(figure: Figure, layout: FigureLayout) -> None:
    colorbar = figure.colorbar(
        ScalarMappable(Normalize(0, 100), _COLORMAP),
        cax=figure.add_axes(layout.get_colorbar_rectangle()),
        label="Exact match (%)",
        ticks=[0, 50, 100],
    )
    colorbar.ax.spines[:].set_visible(False)
