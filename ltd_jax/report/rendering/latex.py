"""Renders tables as LaTeX. All text is escaped, so a user-supplied name cannot inject a command."""

from collections.abc import Iterable

from ltd_jax.report.content.elements import Table, TableCell
from ltd_jax.report.formatting import apply_display_names
from ltd_jax.report.statistics.marks import FOOTNOTES

_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # After a row's \\, LaTeX would read [ and * as its arguments.
    | {char: f"{{{char}}}" for char in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "†": r"\dag{}",
        "‡": r"\ddag{}",
        "§": r"\S{}",
        "±": r"$\pm$",
        "≥": r"$\geq$",
        "×": r"$\times$",
        "…": r"\dots{}",
        '"': "''",
        "−": "$-$",
        "–": "--",
        "“": "``",
        "”": "''",
    }
)
# pdfLaTeX stops at most other characters outside ASCII, so they are written as escape sequences.
_SUPPORTED_CHARS = frozenset(map(chr, [*range(128), *_ESCAPES])) | frozenset("àáâäçèéêëíîïñóôöøúüßÄÉÖÜ")


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets the printable `text` literally."""
    return "".join(char if char in _SUPPORTED_CHARS else ascii(char)[1:-1] for char in text).translate(
        _ESCAPES
    )


def render_tabular(table: Table) -> str:
    """Render `table` as a `tabular` environment for `\\input`. It requires the booktabs package."""
    alignments = "".join("l" if table.is_left_aligned(index) else "r" for index in range(len(table.columns)))
    body_text = "".join(_get_text(cell) for row in table.rows for cell in row)
    lines = [
        f"% {escape_latex(table.title)}. {escape_latex(table.latex_caption or table.caption)}",
        *(f"% {escape_latex(footnote)}" for mark, footnote in FOOTNOTES.items() if mark in body_text),
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        *_render_column_groups(table),
        _render_row(_render_cell(TableCell(column)) for column in table.columns),
        r"\midrule",
        *(_render_row(map(_render_cell, row)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _render_column_groups(table: Table) -> list[str]:
    headings, rules, start = [], [], 1
    for heading, span in table.column_groups:
        headings.append(rf"\multicolumn{{{span}}}{{c}}{{{_render_cell(heading)}}}")
        if heading.text:
            rules.append(rf"\cmidrule(lr){{{start}-{start + span - 1}}}")
        start += span
    return [_render_row(headings), "".join(rules)] if headings else []


def _render_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _get_text(cell: TableCell) -> str:
    return cell.one_line_text or cell.text


def _render_cell(cell: TableCell) -> str:
    text = escape_latex(apply_display_names(_get_text(cell)))
    return rf"\textbf{{{text}}}" if cell.is_best else text
