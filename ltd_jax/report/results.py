"""`Results`, the return value of `ltd_jax.run`, and the writers of results.csv and diagnosis.csv."""

from collections.abc import Iterable
from functools import cached_property

import pandas as pd
from etils import epath

from ltd_jax.report.content.overview import build_overview
from ltd_jax.report.rendering.csv import encode_csv
from ltd_jax.report.rendering.overview import render_overview_html, render_overview_text
from ltd_jax.report.statistics import frames
from ltd_jax.report.statistics.comparisons import (
    Comparison,
    check_baseline,
    group_comparisons,
    list_all_groups,
)
from ltd_jax.runtime import files
from ltd_jax.workdir.records import RunRecord

_NO_RUNS_MESSAGE = "No run has finished yet."
_INCOMPLETE_MESSAGE = (
    "Incomplete: only the finished runs are shown. Run the study again to finish the others."
)


class Results:
    """A study's finished runs. Prints, and displays in a notebook, as a grid of causes and its accuracies.

    Attributes:
        records: One `RunRecord` per finished run.
        workdir: The directory that holds the report.
        is_complete: False if the study stopped early, for example at `train.minutes`.
        baseline: The model that the others are compared with. An unknown one raises `UserError`.
    """

    def __init__(
        self,
        records: Iterable[RunRecord],
        workdir: epath.PathLike | None = None,
        is_complete: bool = True,
        baseline: str | None = None,
    ) -> None:
        self.records = list(records)
        self.workdir = workdir
        self.is_complete = is_complete
        self.baseline = baseline
        if baseline is not None:
            check_baseline(self._comparisons, baseline)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row per run: its accuracy in percent by region, parameters, tokens, tuned and status."""
        return frames.build_run_frame(list_all_groups(self._comparisons))

    @cached_property
    def examples(self) -> pd.DataFrame:
        """One row per run and test example."""
        return frames.build_example_frame(list_all_groups(self._comparisons))

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per task and model, with the means over its seeds."""
        return frames.build_mean_frame(list_all_groups(self._comparisons))

    @cached_property
    def diagnosis(self) -> pd.DataFrame:
        """One row per run and cause, as in diagnosis.csv. `detected` is missing for an untested cause."""
        return frames.build_diagnosis_frame(list_all_groups(self._comparisons))

    @cached_property
    def _comparisons(self) -> list[Comparison]:
        return group_comparisons(self.records)

    def __repr__(self) -> str:
        text = render_overview_text(build_overview(self._comparisons, self.baseline)) or _NO_RUNS_MESSAGE
        return text if self.is_complete else f"{text}\n\n{_INCOMPLETE_MESSAGE}"

    def _repr_html_(self) -> str:
        html = render_overview_html(build_overview(self._comparisons, self.baseline)) or _NO_RUNS_MESSAGE
        return html if self.is_complete else f"{html}<p><strong>{_INCOMPLETE_MESSAGE}</strong></p>"


def write_results(records: Iterable[RunRecord], path: epath.PathLike) -> None:
    """Write results.csv to `path`: for each of `records`, one row per region and one for `ood`.

    Raises:
        UserError: A record is malformed.
    """
    frame = frames.build_region_frame(list_all_groups(group_comparisons(records)))
    files.write_bytes(epath.Path(path), encode_csv(frame))


def write_diagnosis_table(records: Iterable[RunRecord], path: epath.PathLike) -> None:
    """Write diagnosis.csv to `path`: one row for each of `records` and each cause.

    Raises:
        UserError: A record is malformed.
    """
    frame = Results(records).diagnosis
    flags = {name: frame[name].map({True: "true", False: "false"}) for name in frame.select_dtypes("boolean")}
    files.write_bytes(epath.Path(path), encode_csv(frame.assign(**flags)))
