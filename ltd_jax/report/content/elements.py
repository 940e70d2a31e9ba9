"""The data types of a report's content. All strings are plain text, which the renderers escape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

from ltd_jax.report.statistics.curves import Curve

AXIS_LABELS = {"gap": "Gap (letters)", "length": "Target length (letters)", "padding": "Padding (letters)"}
MAX_MODEL_COLUMNS = 6  # More models than this exceed the page width.

# "count" is an integer axis.
type XScale = Literal["count", "log", "steps"]
type YScale = Literal["percent", "difference", "frequency", "loss"]


@dataclass(frozen=True)
class Sentence:
    label: str  # The model label that determines its color.
    subject: str
    predicate: str


@dataclass(frozen=True)
class Command:
    text: str  # Introduces `line`.
    line: str  # Quoted for a POSIX shell.


@dataclass(frozen=True)
class Badge:
    text: str
    css_class: str


@dataclass(frozen=True)
class TableCell:
    text: str
    notes: tuple[str, ...] = ()  # LaTeX omits them.
    css_class: str = ""
    badges: tuple[Badge, ...] = ()
    anchor: str = ""  # Of the section that the badges link to.
    one_line_text: str = ""  # Replaces `text` in LaTeX.
    is_best: bool = False


EMPTY_CELL = TableCell("")


@dataclass(frozen=True, eq=False)
class Table:
    name: str  # The stem of its filenames, and its HTML id.
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    values: pd.DataFrame  # For CSV: unrounded, with one value per column.
    label_column_count: int = 2  # The leading columns that hold left-aligned text.
    column_groups: Sequence[tuple[TableCell, int]] = ()  # Headings above `columns`, each with its span.
    is_grid: bool = False  # Every cell holds text, and the caption is a legend below the table.
    latex_caption: str = ""  # Replaces `caption` in LaTeX.

    def is_left_aligned(self, column: int) -> bool:
        """Return whether the column at this index holds text, and not numbers."""
        is_text = any(row[column].css_class == "stub" for row in self.rows)
        return self.is_grid or column < self.label_column_count or is_text


@dataclass(frozen=True)
class LineStyle:
    color: str
    marker: str = "o"
    is_reference: bool = False  # Dashed, without markers.
    is_scatter: bool = False  # Hollow markers, without a line.


@dataclass(frozen=True, eq=False)
class Line:
    curve: Curve
    style: LineStyle


@dataclass(frozen=True, eq=False)
class Heatmap:
    x_edges: Float[np.ndarray, " columns+1"]
    y_edges: Float[np.ndarray, " rows+1"]
    accuracy: Float[np.ndarray, "rows columns"]
    # An axis with tick labels is categorical, with its categories at 0, 1, 2 and so on.
    x_tick_labels: Sequence[str] = ()
    y_tick_labels: Sequence[str] = ()
    training_box: tuple[float, float, float, float] | None = None  # Left, bottom, right, top.


@dataclass(frozen=True, eq=False)
class Panel:
    title: str
    lines: Sequence[Line] = ()
    heatmap: Heatmap | None = None
    row_title: str = ""


@dataclass(frozen=True, eq=False)
class Chart:
    name: str  # The stem of its filenames, and its HTML id.
    title: str
    caption: str
    panels: Sequence[Panel]  # Empty if there is no data to plot.
    x_label: str
    y_label: str = "Exact match (%)"
    legend: dict[str, LineStyle] = field(default_factory=dict)
    column_count: int | None = None  # None derives it from the number of panels.
    training_limit: int | None = None  # The maximum x in the training set.
    x_scale: XScale = "count"
    y_scale: YScale = "percent"


@dataclass(frozen=True)
class FailedExample:
    """A failed test example, with the prediction split at its first wrong token."""

    run_label: str
    region: str
    prompt: str
    completion: str
    correct_prefix: str
    wrong_token: str  # Empty if the prediction ends early.
    suffix: str


@dataclass(frozen=True, eq=False)
class CauseReport:
    """One finding of one run's diagnosis."""

    cause: str
    verdict: Badge
    limit: str
    evidence: str
    next_step: Command | None


@dataclass(frozen=True)
class ProbeSeries:
    label: str
    is_control: bool
    points: Sequence[tuple[int, float, float, float]]  # The value, the accuracy and its bounds.


@dataclass(frozen=True)
class ProbePanel:
    x_label: str
    series: Sequence[ProbeSeries]
    threshold: float
    in_max: int | None  # The largest value in distribution.


@dataclass(frozen=True)
class DependencyMatrix:
    title: str
    row_labels: Sequence[str]
    values: Sequence[Sequence[int]]  # In percent.
    error_row: int | None = None  # Of the first wrong token.


@dataclass(frozen=True)
class DependencyFigure:
    title: str
    prompt: str
    column_labels: Sequence[str]
    column_indices: Sequence[int]  # Into `prompt`.
    matrices: Sequence[DependencyMatrix]


@dataclass(frozen=True, eq=False)
class Section:
    title: str
    elements: Sequence["Element"]
    is_open: bool = False
    badges: Sequence[Badge] = ()
    subtitle: str = ""
    anchor: str = ""  # Its HTML id.


# A string is a paragraph.
type Element = (
    str
    | Command
    | list[Sentence]
    | list[FailedExample]
    | list[CauseReport]
    | list[ProbePanel]
    | DependencyFigure
    | Table
    | Chart
    | Section
)


@dataclass(frozen=True, eq=False)
class PagePart:
    """The content for one comparison."""

    name: str
    summary: Sequence[Element]  # Shown in the page's header.
    sections: Sequence[Section]


@dataclass(frozen=True, eq=False)
class Page:
    title: str
    subtitle: str
    footnotes: Sequence[str]
    colors: dict[str, str]  # By model label.
    parts: Sequence[PagePart]
    cites_paper: bool
