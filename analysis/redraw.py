"""Regenerate the published reports, figures, tables and summaries from the committed results.

    python -m analysis.redraw

In a Markdown page, the table or paragraph after a `<!-- name -->` line is generated. In a config's
docstring, the text from "Expected:" is generated, and in a task's config also the "Time:" line.
"""

import re
import shutil
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from analysis import config_docstrings, generalization, planted_faults, speed, table1
from analysis.benchmark.tables import render_markdown_table
from ltd_jax.report.page import write_report
from ltd_jax.report.results import Results
from ltd_jax.runtime import files
from ltd_jax.workdir import records

ANALYSIS_DIRECTORY = Path(__file__).parent
ROOT_DIRECTORY = ANALYSIS_DIRECTORY.parent
_PAGE_PATTERNS = ("README.md", "analysis/README.md", "docs/*.md")
_BLOCK_PATTERN = re.compile(r"^<!-- (?P<name>.+) -->\n\n(?:.+\n)*", re.MULTILINE)
_PARAGRAPH_WIDTH = 120

# A table, or Markdown text.
type Block = pd.DataFrame | str


def load_studies() -> dict[str, Results]:
    """The results of each workdir under analysis/results, by directory name."""
    return {
        path.name: Results(records.read_runs(files.resolve_path(path)))
        for path in sorted(ANALYSIS_DIRECTORY.glob("results/*/"))
    }


def create_blocks(studies: Mapping[str, Results]) -> dict[str, Block]:
    """Every generated table and paragraph, by the name in its marker."""
    paper, muon = studies["paper"], studies["paper_muon"]
    return {
        **table1.create_tables(paper),
        **table1.create_summaries(paper),
        **table1.create_recipe_tables(pd.read_csv(ANALYSIS_DIRECTORY / "recipes.csv")),
        "optimizer regions": table1.compare_optimizers({"soap": paper.table, "muon": muon.table}),
        **generalization.create_result_blocks(
            studies["generalise"].table, pd.read_csv(ANALYSIS_DIRECTORY / "longer_targets.csv")
        ),
        **generalization.create_screening_blocks(ANALYSIS_DIRECTORY / "screening.csv"),
        **speed.create_blocks(ANALYSIS_DIRECTORY / "timings"),
        **planted_faults.create_blocks(pd.read_csv(planted_faults.RESULTS_PATH)),
    }


def render_block(block: Block) -> str:
    """`block` as Markdown. Text without a line break is wrapped as one paragraph."""
    if isinstance(block, pd.DataFrame):
        rows = [list(map(_format_value, row)) for row in block.itertuples(index=False)]
        return render_markdown_table(list(block.columns), rows)
    if "\n" in block:
        return block
    return textwrap.fill(block, _PARAGRAPH_WIDTH, break_long_words=False, break_on_hyphens=False)


def _format_value(value: object) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def render_page(path: Path, blocks: Mapping[str, Block]) -> str:
    """The page at `path` with each marked block regenerated. Raises ValueError for an unknown marker."""

    def replace_block(match: re.Match[str]) -> str:
        name = match["name"]
        if name not in blocks:
            raise ValueError(f"{path} has the unknown marker {name!r}. Use one of {sorted(blocks)}.")
        return f"<!-- {name} -->\n\n{render_block(blocks[name])}\n"

    return _BLOCK_PATTERN.sub(replace_block, path.read_text(encoding="utf-8"))


def find_outdated_files(
    studies: Mapping[str, Results], root_directory: Path = ROOT_DIRECTORY
) -> dict[Path, str]:
    """The expected text of each page or config under `root_directory` that differs from the results."""
    blocks = create_blocks(studies)
    expected_texts = {
        path: render_page(path, blocks) for pattern in _PAGE_PATTERNS for path in root_directory.glob(pattern)
    }
    run_times = pd.read_csv(ANALYSIS_DIRECTORY / "run_times.csv")
    expected_texts |= config_docstrings.render_configs(root_directory / "configs", studies, run_times)
    return {path: text for path, text in expected_texts.items() if text != path.read_text(encoding="utf-8")}


def write_figures(studies: Mapping[str, Results], output_directory: Path) -> None:
    """Render the studies' reports, and copy the published pages and figures to `output_directory`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        reports = Path(temporary_directory)
        for name in ("paper", "small", "generalise"):
            write_report(studies[name].records, reports / name)
        for name in ("small", "generalise"):
            shutil.copyfile(reports / name / "index.html", output_directory / f"{name}.html")
        length_figure = "length_at_trained_gaps.png"
        shutil.copyfile(reports / "generalise" / length_figure, output_directory / length_figure)
        shutil.copyfile(reports / "paper" / length_figure, output_directory / f"paper_{length_figure}")
        for path in reports.glob("paper/figure[123]_*.png"):
            shutil.copyfile(path, output_directory / path.name)


def main() -> None:
    studies = load_studies()
    for path, text in find_outdated_files(studies).items():
        path.write_text(text, encoding="utf-8")
        print(f"Updated {path.relative_to(ROOT_DIRECTORY)}")
    write_figures(studies, ANALYSIS_DIRECTORY)


if __name__ == "__main__":
    main()
