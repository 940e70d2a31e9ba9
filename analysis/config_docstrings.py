"""The generated lines of the docstrings in configs/."""

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from analysis import table1
from ltd_jax.report import paper
from ltd_jax.report.results import Results

_LINE_WIDTH = 110


def render_configs(
    config_directory: Path, studies: Mapping[str, Results], run_times: pd.DataFrame
) -> dict[Path, str]:
    """The source of each config that has published results, with its docstring regenerated.

    Args:
        config_directory: The directory of the config files.
        studies: The published results, by config name.
        run_times: The columns `task`, `model`, `tokens` and `core_minutes`, for the `paper` runs that were
            timed. A row applies only while the published run has the same token count.
    """
    cells = table1.select_cells(studies["paper"])
    timed_cells = cells.reset_index().merge(run_times, on=["task", "model", "tokens"])
    endings = {
        task: f"{_describe_time(timed_cells[timed_cells['task'] == task])}\n{_describe_row(cells, task)}"
        for task in paper.TASKS
    }
    endings["paper"] = _describe_table1(cells)
    endings["small"] = _describe_small(studies["small"].table)
    endings["generalise"] = _describe_generalise(studies["generalise"].table)
    paths = {config_directory / f"{name}.py": ending for name, ending in endings.items()}
    return {path: _replace_docstring_ending(path, ending) for path, ending in paths.items()}


def _replace_docstring_ending(path: Path, ending: str) -> str:
    """The source at `path`, with `ending` in place of the docstring's text from the same label on."""
    label = ending.partition(" ")[0]
    source, match_count = re.subn(
        rf'(?ms)^{label} .*?^(?=""")', lambda _: f"{ending}\n", path.read_text(encoding="utf-8"), count=1
    )
    if not match_count:
        raise ValueError(f"The docstring of {path} has no line that starts with {label!r}. Add one.")
    return source


def _describe_time(timed_cells: pd.DataFrame) -> str:
    times = [f"{cell.core_minutes:g} minutes for {cell.model}" for cell in timed_cells.itertuples()]
    measured = f" Measured on one CPU core: {', '.join(times)}." if times else ""
    return textwrap.fill(f"Time: hours on a laptop (an estimate).{measured}", _LINE_WIDTH)


def _describe_row(cells: pd.DataFrame, task: str) -> str:
    columns = {region: table1.compare_with_paper(cells, region).loc[task] for region in ("in", "ood")}
    columns["million tokens"] = table1.create_grid(cells["tokens"] / 1e6).loc[task]
    table = pd.DataFrame(columns).rename_axis(index=None).to_string(col_space=14)
    lines = [
        "Expected: exact match in percent, with the paper's in parentheses.",
        "",
        textwrap.indent(table, "    "),
    ]
    notes = {f"{table1.MISSING_MARK} (": "A dash marks a cell that has not run.", "‡": table1.TRIVIAL_NOTE}
    if legend := " ".join(note for mark, note in notes.items() if mark in table):
        lines += ["", legend]
    return "\n".join(lines)


def _describe_table1(cells: pd.DataFrame) -> str:
    means = cells[["in", "ood", "paper in", "paper ood"]].mean()
    return textwrap.fill(
        f"Expected: over the {len(cells)} cells that have run, means of {means['in']:.1f} in distribution "
        f"and {means['ood']:.1f} out of it. The paper has {means['paper in']:.1f} and "
        f"{means['paper ood']:.1f} for the same cells. analysis/README.md has each cell.",
        _LINE_WIDTH,
    )


def _describe_small(cells: pd.DataFrame) -> str:
    return (
        f"Expected: means of {cells['in'].mean():.1f} in distribution and {cells['ood'].mean():.1f} out of "
        "it. analysis/small.html has each cell."
    )


def _describe_generalise(cells: pd.DataFrame) -> str:
    means = cells.groupby("model")["ood"].mean()
    return textwrap.fill(
        f"Expected: a mean of {means['pointer']:.1f} out of distribution for pointer (over "
        f"{cells.query('model == "pointer"')['seeds'].min()} seeds), and at most "
        f"{means.drop('pointer').max():.1f} for the other models. docs/generalisation.md has the tables.",
        _LINE_WIDTH,
    )
