"""Writes the report: a self-contained HTML page, and a separate file for each figure and table."""

from collections.abc import Iterable

from etils import epath

from ltd_jax.report.content.sections import build_page
from ltd_jax.report.rendering.html import INDEX_FILENAME, render_page
from ltd_jax.report.rendering.manifest import replace_report_files
from ltd_jax.report.statistics.comparisons import check_baseline, group_comparisons
from ltd_jax.workdir.records import RunRecord


def write_report(
    records: Iterable[RunRecord], output_directory: epath.PathLike, baseline: str | None = None
) -> epath.Path:
    """Write the report of `records` to `output_directory`, replacing any previous report there.

    `baseline` is the label of the model that the others are compared with.

    Returns:
        The path of the HTML page.

    Raises:
        UserError: A record is malformed, or `baseline` is unknown.
    """
    directory, comparisons = epath.Path(output_directory), group_comparisons(records)
    check_baseline(comparisons, baseline)
    replace_report_files(directory, render_page(build_page(comparisons, baseline)))
    return directory / INDEX_FILENAME
