"""Bringing stored runs up to date from their weights: for a changed test set, or a missing diagnosis."""

import logging
from collections.abc import Sequence

import jax

from ltd_jax.diagnosis.caps import get_bounded_caps
from ltd_jax.diagnosis.causes import diagnose_subject
from ltd_jax.diagnosis.trained_subject import TrainedSubject
from ltd_jax.errors import UserError
from ltd_jax.evaluation.evaluator import get_shared_evaluator
from ltd_jax.models.adapters.flat_model import FlatParams
from ltd_jax.runtime import files, signals
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study import run_writer
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.study.stored_runs import map_runs
from ltd_jax.training import checkpointing
from ltd_jax.workdir import layout, records, run_configs, weights
from ltd_jax.workdir.diagnosis import write_diagnosis
from ltd_jax.workdir.schema import StoredConfig

logger = logging.getLogger(__name__)


def update_stored_runs(runs: Sequence[RunSpec], saved_work: SavedWork) -> None:
    """Nothing is retrained. The runs are registered, and the caller holds the lock.

    Raises:
        UserError: a finished run needs rescoring and has no weights. Nothing is then changed.
    """
    states = dict(zip(runs, files.map_parallel(_get_state, runs), strict=True))
    for run, state in states.items():
        if state == "unscorable":
            raise UserError(
                f"The test set of {run.directory} has changed, but the run has no {layout.WEIGHTS_FILE} "
                f"and {layout.SUMMARY_FILE} to score again. Nothing was changed. Set the data.test_* "
                "settings back, which rebuilds these files from any checkpoint, or give another --workdir."
            )
    if {"untrained", "unscored"} & set(states.values()):
        layout.upgrade_format(runs[0].workdir)
    for run in runs:
        if states[run] == "untrained":
            run_configs.write_config(run.directory, _update_config(run))
    if unscored_runs := [run for run in runs if states[run] == "unscored"]:
        logger.info("Scoring the stored weights of %d runs on the new test set.", len(unscored_runs))
        map_runs(_rescore_run, {run.directory.name: run for run in unscored_runs}, "Scored", saved_work)
    if undiagnosed_runs := {run.directory.name: run for run in runs if states[run] == "undiagnosed"}:
        map_runs(_add_diagnosis, undiagnosed_runs, "Diagnosed", saved_work)


def _get_state(run: RunSpec) -> str:
    names = {path.name for path in files.list_children(run.directory)}
    is_finished, has_weights = (
        layout.OUTCOMES_FILE in names,
        {layout.WEIGHTS_FILE, layout.SUMMARY_FILE} <= names,
    )
    if not run_configs.read_config(run.directory).settings.data.has_same_test_set(run.settings.data):
        return "unscored" if has_weights else "unscorable" if is_finished else "untrained"
    if has_weights and not is_finished:
        # A kill interrupted `_rescore_run`. With a checkpoint, the run is finalized from that as usual.
        return (
            "current"
            if checkpointing.has_checkpoint(run.directory / layout.CHECKPOINTS_DIRECTORY)
            else "unscored"
        )
    return (
        "undiagnosed"
        if has_weights and run.kind == "run" and layout.DIAGNOSIS_FILE not in names
        else "current"
    )


def _update_config(run: RunSpec) -> StoredConfig:
    update = {
        "settings": run.settings,
        "data_checksum": run.data.checksum,
        "format_version": layout.FORMAT_VERSION,
    }
    return run_configs.read_config(run.directory).model_copy(update=update)


def _load_subject(run: RunSpec) -> TrainedSubject:
    flat_params: FlatParams | None = run.model.encode_params(weights.read_weights(run.directory))
    if flat_params is None:
        raise UserError(
            f"The weights in {run.directory} do not match its config. Restore both from a backup."
        )
    return TrainedSubject(get_shared_evaluator(run.model, jax.local_devices()[0]), flat_params)


def _rescore_run(run: RunSpec) -> None:
    subject, summary = _load_subject(run), records.read_summary(run.directory)
    results = run_writer.evaluate_run(run, subject.evaluator, subject.flat_params, summary)
    with signals.delay_exit():
        # The outcomes go first and return last, so that they never stand beside another test set's config.
        if layout.is_finished(run.directory):
            files.remove_path(run.directory / layout.OUTCOMES_FILE)
        run_configs.write_config(run.directory, _update_config(run))
        run_writer.write_results(run.directory, results)


def _add_diagnosis(run: RunSpec) -> None:
    outcomes, data = records.read_table(run.directory / layout.OUTCOMES_FILE), run.settings.data
    diagnosis = diagnose_subject(_load_subject(run), run.task, data, outcomes, get_bounded_caps(data))
    write_diagnosis(run.directory, diagnosis)
