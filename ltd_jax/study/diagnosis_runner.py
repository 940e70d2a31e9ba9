"""Diagnosing stored runs, and adding the diagnoses to their workdir."""

from typing import Any

import jax
from etils import epath

from ltd_jax.diagnosis.caps import get_full_caps
from ltd_jax.diagnosis.causes import update_diagnosis
from ltd_jax.diagnosis.trained_subject import TrainedSubject
from ltd_jax.evaluation.evaluator import get_shared_evaluator
from ltd_jax.evaluation.trained_model import TrainedModel
from ltd_jax.report.results import Results
from ltd_jax.runtime import files
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study.reporting import write_reports
from ltd_jax.study.stored_runs import load_trained_runs, map_runs, open_enclosing_workdir
from ltd_jax.workdir import layout, records
from ltd_jax.workdir.diagnosis import read_diagnosis, write_diagnosis


def run_diagnoses(
    path: epath.PathLike, model: Any, task: Any, cap_overrides: tuple[int | None, ...], saved_work: SavedWork
) -> Results:
    """See `api.diagnose`. A run that already has a diagnosis with the same caps keeps it."""
    runs = load_trained_runs(files.resolve_path(path), model, task)
    caps = {run: get_full_caps(run.settings.data, *cap_overrides) for run in runs}

    def diagnose_run(run: TrainedModel) -> None:
        assert run.task
        subject = TrainedSubject(
            get_shared_evaluator(run.flat_model, jax.local_devices()[0]), run.flat_params
        )
        outcomes, stored = records.read_table(run.folder / layout.OUTCOMES_FILE), read_diagnosis(run.folder)
        diagnosis = update_diagnosis(stored, subject, run.task, run.settings.data, outcomes, caps[run])
        if diagnosis is not stored:
            write_diagnosis(run.folder, diagnosis)

    with open_enclosing_workdir(runs[0].folder) as workdir:
        map_runs(diagnose_run, {run.folder.name: run for run in runs}, "Diagnosed", saved_work)
        return write_reports(workdir) if workdir else Results(records.read_runs(runs[0].folder))
