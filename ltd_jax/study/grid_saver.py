"""Saving a grid's cells as they finish, so that a stop, an error or a kill keeps them."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import pandas as pd
from etils import epath

from ltd_jax.data.grid_cells import AXES
from ltd_jax.runtime import signals
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.workdir import records

_MIN_INTERVAL_SECONDS = 1.0  # A bucket accepts one write a second to an object.


class GridSaver:
    """Writes on its own thread, so that no cell waits in memory for a slow cell after it."""

    def __init__(self, path: epath.Path, saved_work: SavedWork) -> None:
        self.cells: list[pd.DataFrame] = []
        self._path, self._saved_work, self._saved_count = path, saved_work, 0
        self._table = records.read_table(path) if path.exists() else None
        self._thread, self._is_closing = ThreadPoolExecutor(1), threading.Event()
        self._pending_saves: list[Future[None]] = []

    def add_cell(self, cell: pd.DataFrame) -> None:
        self.cells.append(cell)
        self._pending_saves.append(self._thread.submit(self._save_new_cells))
        while self._pending_saves and self._pending_saves[0].done():
            self._pending_saves.pop(0).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing.set()
        self._thread.shutdown()
        for save in self._pending_saves:
            save.result()

    def _save_new_cells(self) -> None:
        if not (new_cells := self.cells[self._saved_count :]):
            return
        with signals.delay_exit():
            self._table = merge_cells(pd.concat([self._table, *new_cells]))
            records.write_table(self._path, self._table)
            self._saved_count += len(new_cells)
            self._saved_work.note = f"Saved: {self._saved_count:,} of the grid's cells, in {self._path}."
            self._is_closing.wait(_MIN_INTERVAL_SECONDS)


def merge_cells(table: pd.DataFrame) -> pd.DataFrame:
    """A cell keeps its largest sample, unless the model returned non-finite logits on any."""
    positions = table["nonfinite_position"].fillna(-1).astype(int)  # Earlier versions did not store it.
    sorted_table = table.assign(nonfinite_position=positions).sort_values(
        [*AXES, "nonfinite_position", "total"]
    )
    return sorted_table.drop_duplicates(AXES, keep="last")
