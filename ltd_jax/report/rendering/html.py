"""Renders a `Page` as HTML, and each of its charts and tables as separate files."""

import base64
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from ltd_jax.report import paper
from ltd_jax.report.content.elements import (
    CauseReport,
    Chart,
    Command,
    DependencyFigure,
    FailedExample,
    Page,
    ProbePanel,
    Section,
    Sentence,
    Table,
)
from ltd_jax.report.rendering import svg
from ltd_jax.report.rendering.csv import encode_csv
from ltd_jax.report.rendering.figures import render_chart
from ltd_jax.report.rendering.latex import render_tabular
from ltd_jax.runtime import files

INDEX_FILENAME = "index.html"
_CSS_PIXELS_PER_INCH = 150
# The template dispatches on these, as in `{% if element is table %}`.
_ELEMENT_TESTS = {
    "section": lambda element: isinstance(element, Section),
    "table": lambda element: isinstance(element, Table),
    "chart": lambda element: isinstance(element, Chart),
    "command": lambda element: isinstance(element, Command),
    "dependency_figure": lambda element: isinstance(element, DependencyFigure),
    "cause_list": lambda element: isinstance(element, list) and isinstance(element[0], CauseReport),
    "probe_list": lambda element: isinstance(element, list) and isinstance(element[0], ProbePanel),
    "sentence_list": lambda element: isinstance(element, list) and isinstance(element[0], Sentence),
    "example_list": lambda element: isinstance(element, list) and isinstance(element[0], FailedExample),
}


def render_page(page: Page) -> dict[str, bytes]:
    """Return the report's files by filename. `INDEX_FILENAME` is last, after the files that it links to."""
    contents: dict[str, bytes] = {}
    parts = [
        (part, _FileExporter(contents, f"data{number}_" if len(page.parts) > 1 else ""))
        for number, part in enumerate(page.parts, 1)
    ]
    html = _load_template().render(page=page, parts=parts, paper_title=paper.TITLE, svg=svg)
    return contents | {INDEX_FILENAME: html.encode()}


@dataclass(frozen=True)
class _FileExporter:
    """Adds files to `contents`. The template calls it, so only elements on the page are exported."""

    contents: dict[str, bytes]
    prefix: str

    def export_chart(self, chart: Chart) -> dict[str, Any]:
        image = render_chart(chart)
        width, height = (round(inches * _CSS_PIXELS_PER_INCH) for inches in image.size_inches)
        return {
            "filenames": self._add_files(chart.name, pdf=image.pdf, png=image.png),
            "png_base64": base64.b64encode(image.png).decode(),
            "width": width,
            "height": height,
        }

    def export_table(self, table: Table) -> dict[str, str]:
        return self._add_files(table.name, csv=encode_csv(table.values), tex=render_tabular(table).encode())

    def _add_files(self, stem: str, **content_by_suffix: bytes) -> dict[str, str]:
        """Add one file per suffix, and return the filenames by suffix."""
        filenames = {}
        for suffix, content in content_by_suffix.items():
            filenames[suffix] = files.sanitize_filename(f"{self.prefix}{stem}.{suffix}")
            self.contents[filenames[suffix]] = content
        return filenames


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests.update(_ELEMENT_TESTS)
    template_file = resources.files("ltd_jax.report.rendering").joinpath("page.html.jinja")
    return environment.from_string(template_file.read_text(encoding="utf-8"))
