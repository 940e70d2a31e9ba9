"""Draws probe plots and dependency maps as inline SVG. A study has hundreds, and matplotlib is too slow."""

import collections
import math
from html import escape

from ltd_jax.report.content.elements import DependencyFigure, DependencyMatrix, ProbePanel

# All lengths are in CSS pixels.
_PLOT_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 40, 286, 8, 128
_LEGEND_TOP, _LINE_HEIGHT = 174, 14
_MIN_TICK_SPACING = 30
_SERIES_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
_CELL_SIZE = 14
_SHADE_COUNT = 10


def render_probe_panel(panel: ProbePanel) -> str:
    """Draw accuracy against the probed value, on a logarithmic axis."""
    values = sorted(
        {point[0] for series in panel.series for point in series.points} | {panel.in_max or 0} - {0}
    ) or [0]
    low, high = math.log1p(values[0]), math.log1p(values[-1])

    def get_x(value: float) -> int:
        fraction = (math.log1p(value) - low) / (high - low) if high > low else 0.5
        return round(_LEFT + 8 + fraction * (_RIGHT - _LEFT - 8))

    def get_y(accuracy: float) -> int:
        return round(_BOTTOM - accuracy / 100 * (_BOTTOM - _TOP))

    parts = [
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" class="axis"/>',
        f'<path d="M{_LEFT} {get_y(panel.threshold)}H{_RIGHT}" class="threshold"/>',
        *(_draw_text(_LEFT - 4, get_y(tick) + 4, f"{tick}%", "end") for tick in (0, 50, 100)),
        _draw_text((_LEFT + _RIGHT) // 2, _BOTTOM + 28, panel.x_label),
    ]
    if panel.in_max:
        parts.append(
            f'<path d="M{get_x(panel.in_max)} {_TOP}V{_BOTTOM}" class="axis" stroke-dasharray="1 3"/>'
        )
    previous_x = -math.inf
    for value in values:
        x = get_x(value)
        if value == values[-1] or min(x - previous_x, get_x(values[-1]) - x) >= _MIN_TICK_SPACING:
            parts += [f'<path d="M{x} {_BOTTOM}v3" class="axis"/>', _draw_text(x, _BOTTOM + 14, f"{value:,}")]
            previous_x = x
    for index, series in enumerate(panel.series):
        color, legend_y = _SERIES_COLORS[index % len(_SERIES_COLORS)], _LEGEND_TOP + index * _LINE_HEIGHT
        # Series at one value are offset, so that their bars do not hide each other.
        points = [(get_x(value) + 2 * index, *map(get_y, accuracies)) for value, *accuracies in series.points]
        line = "M" + "L".join(f"{x} {y}" for x, y, _, _ in points)
        bars = "".join(f"M{x} {y_low}V{y_high}" for x, _, y_low, y_high in points)
        markers = "".join(f"M{x} {y}h0" for x, y, _, _ in points) + f"M{_LEFT + 9} {legend_y - 4}h0"
        dashes = ' stroke-dasharray="4 3"' if series.is_control else ""
        parts += [
            f'<g stroke="{color}"><path d="{line}M{_LEFT} {legend_y - 4}h18"{dashes}/>',
            f'<path d="{bars}" opacity=".5"/><path d="{markers}" class="markers"/></g>',
            _draw_text(_LEFT + 23, legend_y, series.label, "start"),
        ]
    height = _LEGEND_TOP + len(panel.series) * _LINE_HEIGHT
    return _wrap_svg(parts, _PLOT_WIDTH, height, "probes", f"Accuracy by {panel.x_label}")


def render_dependency_matrix(figure: DependencyFigure, matrix: DependencyMatrix) -> str:
    """Draw `matrix` under the prompt letters of `figure`. A vertical line marks omitted prompt tokens."""
    left, top = _CELL_SIZE + 4, 2 * _CELL_SIZE + 8
    width, height = _CELL_SIZE * len(figure.column_labels), _CELL_SIZE * len(matrix.values)
    paths_by_shade = collections.defaultdict(list)
    for row, row_values in enumerate(matrix.values):
        for column, value in enumerate(row_values):
            if (shade := round(min(value, 100) * _SHADE_COUNT / 100)) > 0:
                x, y = left + column * _CELL_SIZE, top + row * _CELL_SIZE
                paths_by_shade[shade].append(f"M{x} {y}h{_CELL_SIZE}v{_CELL_SIZE}h-{_CELL_SIZE}z")
    indices = figure.column_indices
    separators = "".join(
        f"M{left + column * _CELL_SIZE} {top - _CELL_SIZE}v{height + _CELL_SIZE}"
        for column in range(1, len(indices))
        if indices[column] > indices[column - 1] + 1
    )
    parts = [
        _draw_text(left, _CELL_SIZE, matrix.title, "start", "title"),
        f'<rect x="{left}" y="{top}" width="{width}" height="{height}"/>',
        *(
            f'<path d="{"".join(paths)}" class="cells" opacity="{shade / _SHADE_COUNT}"/>'
            for shade, paths in sorted(paths_by_shade.items())
        ),
        f'<path d="{separators}" class="axis"/>',
        *(
            _draw_text(left + column * _CELL_SIZE + _CELL_SIZE // 2, top - 4, label)
            for column, label in enumerate(figure.column_labels)
        ),
        *(
            _draw_text(
                left // 2,
                top + (row + 1) * _CELL_SIZE - 2,
                label,
                css_class="error" * (row == matrix.error_row),
            )
            for row, label in enumerate(matrix.row_labels[: len(matrix.values)])
        ),
    ]
    return _wrap_svg(
        parts, max(left + width + 1, 80), top + height + 2, "map", f"The {matrix.title} dependencies"
    )


def _draw_text(x: int, y: int, text: str, anchor: str = "", css_class: str = "") -> str:
    """The page's style centers text that has no `anchor`."""
    classes = " ".join(filter(None, (anchor, css_class)))
    return f'<text x="{x}" y="{y}"{f' class="{classes}"' if classes else ""}>{escape(text)}</text>'


def _wrap_svg(parts: list[str], width: int, height: int, css_class: str, description: str) -> str:
    attributes = f'class="{css_class}" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {attributes} role="img" aria-label="{escape(description)}">{"".join(parts)}</svg>'
