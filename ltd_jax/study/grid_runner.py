"""Evaluating trained runs on a grid, and adding the cells to their workdir."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd
from etils import epath

from ltd_jax.evaluation import grid
from ltd_jax.runtime import files
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study.grid_saver import GridSaver
from ltd_jax.study.reporting import write_reports
from ltd_jax.study.stored_runs import load_trained_runs, open_enclosing_workdir
from ltd_jax.workdir import layout

logger = logging.getLogger(__name__)


def run_grids(
    path: epath.PathLike,
    gaps: Sequence[int] | None,
    lengths: Sequence[int] | None,
    paddings: Sequence[int] | None,
    count: int,
    model: Any,
    task: Any,
    saved_work: SavedWork,
) -> pd.DataFrame:
    """See `api.evaluate`. Each cell is saved when it finishes, and recorded in `saved_work`."""
    runs, tables = load_trained_runs(files.resolve_path(path), model, task), []
    with open_enclosing_workdir(runs[0].folder) as workdir:
        for index, run in enumerate(runs, 1):
            if len(runs) > 1:
                logger.info("Run %d of %d: %s", index, len(runs), run.folder.name)
            with GridSaver(run.folder / layout.GRID_FILE, saved_work) as saver:
                for cell in grid.evaluate_grid(run, gaps, lengths, paddings, count):
                    if workdir and not saver.cells:
                        layout.upgrade_format(workdir)  # Format 1 has no cells without an accuracy.
                    saver.add_cell(cell)
            tables.append(pd.concat(saver.cells))
            if len(runs) > 1:
                tables[-1].insert(0, "run", run.folder.name)
        if workdir:
            write_reports(workdir)
    cells = pd.concat(tables, ignore_index=True)
    return cells.assign(
        accuracy=100 * cells["correct"] / cells["total"],
        control=100 * cells["control_correct"] / cells["total"],
    )
