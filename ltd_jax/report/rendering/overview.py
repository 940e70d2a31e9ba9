"""Renders the elements of an overview as terminal text, or as HTML for a notebook."""

import html
import itertools
import textwrap
from collections.abc import Sequence

from ltd_jax.report.content.elements import Command, Element, Sentence, Table, TableCell

_MAX_LINE_WIDTH = 110
_COLUMN_SPACING = 2
_CELL_STYLE = "vertical-align:top;padding:3px 8px"
_BADGE_STYLES = {"not_learned": "background:#a4262c;color:#fff;padding:0 4px"}
_MIN_WRAP_WIDTH = 18  # Fits a cause with its limit.


def render_overview_text(elements: Sequence[Element]) -> str:
    """Render `elements` in 110 columns. Commands are not wrapped, so that they can be copied."""
    blocks = []
    for element in elements:
        match element:
            case Table():
                blocks.append(_render_text_table(element))
            case Command():
                blocks.append([*_wrap(element.text), f"    {element.line}"])
            case str():
                blocks.append(_wrap(element))
            case _:
                lines = [f"{sentence.subject} {sentence.predicate}" for sentence in _get_sentences(element)]
                blocks.append([part for line in lines for part in _wrap(line, indent="  ")])
    return "\n\n".join(map("\n".join, blocks))


def render_overview_html(elements: Sequence[Element]) -> str:
    """Render `elements` as an HTML fragment, with inline styles."""
    fragments = []
    for element in elements:
        match element:
            case Table():
                fragments.append(_render_html_table(element))
            case Command():
                code = f'<pre style="white-space:pre-wrap">{html.escape(element.line)}</pre>'
                fragments.append(f"<p>{html.escape(element.text)}</p>{code}")
            case str():
                fragments.append(f"<p>{html.escape(element)}</p>")
            case _:
                fragments += [
                    f"<p><b>{html.escape(sentence.subject)}</b> {html.escape(sentence.predicate)}</p>"
                    for sentence in _get_sentences(element)
                ]
    return "".join(fragments)


def _get_sentences(element: Element) -> list[Sentence]:
    if isinstance(element, list) and (sentences := [item for item in element if isinstance(item, Sentence)]):
        return sentences
    raise TypeError(f"An overview cannot show {element!r}.")


def _wrap(text: str, width: int = _MAX_LINE_WIDTH, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _list_lines(cell: TableCell) -> list[str]:
    return list(filter(None, [cell.text, *(badge.text for badge in cell.badges), *cell.notes]))


def _render_text_table(table: Table) -> list[str]:
    """Columns that do not fit, even when wrapped, continue in further tables."""
    rows = [[[column] for column in table.columns], *(list(map(_list_lines, row)) for row in table.rows)]
    # Wrap at the largest width that fits.
    for wrap_width in range(_MAX_LINE_WIDTH // 2, _MIN_WRAP_WIDTH - 1, -1):
        widths = [max(len(line) for cell in column for line in cell) for column in zip(*rows, strict=True)]
        if sum(min(width, wrap_width) + _COLUMN_SPACING for width in widths) <= _MAX_LINE_WIDTH:
            break
    rows = [
        [[part for line in cell for part in _wrap(line, wrap_width, " ")] for cell in row] for row in rows
    ]
    widths = [
        max((len(line) for cell in column for line in cell), default=0) for column in zip(*rows, strict=True)
    ]
    alignments = ["<" if table.is_left_aligned(column) else ">" for column in range(len(widths))]
    has_row_rules = table.is_grid or any(cell.notes for row in table.rows for cell in row)
    lines = _wrap(table.title)
    for columns in _split_columns(widths, table.label_column_count):
        rule = "-" * (sum(widths[column] + _COLUMN_SPACING for column in columns) - _COLUMN_SPACING)
        lines.append("")
        for index, row in enumerate(rows):
            for texts in itertools.zip_longest(*(row[column] for column in columns), fillvalue=""):
                padded_texts = (
                    f"{text:{alignments[column]}{widths[column]}}"
                    for column, text in zip(columns, texts, strict=True)
                )
                lines.append((" " * _COLUMN_SPACING).join(padded_texts).rstrip())
            if has_row_rules or index in (0, len(rows) - 1):
                lines.append(rule)
    return lines + _wrap(table.caption)


def _split_columns(widths: Sequence[int], label_column_count: int) -> list[list[int]]:
    """Return the column indices of each table: the label columns and at least one other."""
    tables = [list(range(label_column_count))]
    for column in range(label_column_count, len(widths)):
        width = sum(widths[index] + _COLUMN_SPACING for index in tables[-1]) + widths[column]
        if len(tables[-1]) > label_column_count and width > _MAX_LINE_WIDTH:
            tables.append(list(range(label_column_count)))
        tables[-1].append(column)
    return tables


def _render_html_table(table: Table) -> str:
    styles = [
        f'style="text-align:{"left" if table.is_left_aligned(column) else "right"};{_CELL_STYLE}"'
        for column in range(len(table.columns))
    ]

    def render_row(tag: str, contents: Sequence[str]) -> str:
        cells = (f"<{tag} {style}>{content}</{tag}>" for style, content in zip(styles, contents, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    def render_cell(cell: TableCell) -> str:
        lines = [
            html.escape(cell.text),
            *(
                f'<b style="{_BADGE_STYLES.get(badge.css_class, "")}">{html.escape(badge.text)}</b>'
                for badge in cell.badges
            ),
            *(f"<small>{html.escape(note)}</small>" for note in cell.notes),
        ]
        return "<br>".join(filter(None, lines))

    head = render_row("th", list(map(html.escape, table.columns)))
    body = "".join(render_row("td", list(map(render_cell, row))) for row in table.rows)
    return (
        f"<p><strong>{html.escape(table.title)}</strong></p>"
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{html.escape(table.caption)}</p>"
    )
