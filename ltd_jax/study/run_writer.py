"""Writing the files that end a run: its weights, summary and diagnosis and, last, its outcomes."""

import functools
import importlib.metadata
import logging
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from etils import epath

from ltd_jax.diagnosis.caps import get_bounded_caps, merge_caps
from ltd_jax.diagnosis.causes import update_diagnosis
from ltd_jax.diagnosis.trained_subject import TrainedSubject
from ltd_jax.evaluation import causality, outcomes
from ltd_jax.evaluation.evaluator import Evaluator, describe_nonfinite_logits
from ltd_jax.models.adapters.flat_model import FlatParams
from ltd_jax.runtime.devices import Device
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.training import early_stopping
from ltd_jax.training.train_state import Checkpoint
from ltd_jax.workdir import layout, records, weights
from ltd_jax.workdir.diagnosis import Diagnosis, read_diagnosis, write_diagnosis
from ltd_jax.workdir.schema import RunSummary

logger = logging.getLogger(__name__)


class RunResults(NamedTuple):
    summary: RunSummary
    outcomes: pd.DataFrame
    diagnosis: Diagnosis | None


def finalize_run(
    run: RunSpec, checkpoint: Checkpoint, evaluator: Evaluator | None, devices: Sequence[Device]
) -> None:
    """Write the run's summary. Given an `evaluator`, also evaluate and store its best parameters."""
    status = _get_status(run, checkpoint)
    if status == "diverged":
        message = "%s diverged by step %d. Try a lower train.learning_rate."
        logger.warning(message, run.directory.name, checkpoint.step)
    summary = _create_summary(run, status, devices, checkpoint)
    if not evaluator:
        records.write_summary(run.directory, summary)
        return
    results = evaluate_run(run, evaluator, checkpoint.best_params, summary)
    weights.write_weights(run.directory, run.model.decode_params(checkpoint.best_params))
    write_results(run.directory, results)


def evaluate_run(
    run: RunSpec, evaluator: Evaluator, flat_params: FlatParams, summary: RunSummary
) -> RunResults:
    """Score `flat_params` on the test set, and diagnose them. `summary` describes their training."""
    outcome_table, test_fields = _evaluate_test_set(run, evaluator, flat_params)
    diagnosis = read_diagnosis(run.directory)
    if (
        run.kind == "run" or diagnosis
    ):  # A search has many trials, which `ltd-jax diagnose` covers on request.
        caps = get_bounded_caps(run.settings.data)
        caps = merge_caps(caps, diagnosis.caps) if diagnosis else caps
        diagnosis = update_diagnosis(
            diagnosis,
            TrainedSubject(evaluator, flat_params),
            run.task,
            run.settings.data,
            outcome_table,
            caps,
        )
    return RunResults(summary.model_copy(update=test_fields), outcome_table, diagnosis)


def write_results(run_directory: epath.Path, results: RunResults) -> None:
    records.write_summary(run_directory, results.summary)
    if results.diagnosis:
        write_diagnosis(run_directory, results.diagnosis)
    records.write_table(run_directory / layout.OUTCOMES_FILE, results.outcomes)


def write_summary(run: RunSpec, status: str, devices: Sequence[Device]) -> None:
    """For a run that never trained."""
    records.write_summary(run.directory, _create_summary(run, status, devices, None))


def _create_summary(
    run: RunSpec, status: str, devices: Sequence[Device], checkpoint: Checkpoint | None
) -> RunSummary:
    device_kind = devices[0].device_kind
    environment = {
        "device": f"{len(devices)} x {device_kind}" if len(devices) > 1 else device_kind,
        "precision": run.get_precision(devices[0]),
        **_get_package_versions(run.model_spec.adapter_class.package_name),
    }
    return RunSummary(
        status=status,
        param_count=run.model.param_count,
        token_count=checkpoint.token_count if checkpoint else None,
        environment=environment,
        metrics=checkpoint.metrics if checkpoint else [],
    )


def _get_status(run: RunSpec, checkpoint: Checkpoint) -> str:
    # Without one finite validation, the best parameters are still the initial ones.
    if checkpoint.has_diverged or {row["validation_loss"] for row in checkpoint.metrics} == {None}:
        return "diverged"
    final_step = early_stopping.get_final_step(run.settings.train, checkpoint.decay_start_step)
    return "finished" if checkpoint.step == final_step else "paused"


def _evaluate_test_set(
    run: RunSpec, evaluator: Evaluator, flat_params: FlatParams
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Returns the outcome table, and the summary's `failures` and `baselines`."""
    examples, data = run.data.test, run.settings.data
    regions, scores = splits.get_regions(examples, data), evaluator.score_examples(flat_params, examples)
    is_finite = ~scores.is_nonfinite
    if not run.model_spec.is_built_in:
        causality.check_decoding(
            run.model_spec.name, evaluator, flat_params, examples[is_finite], scores.is_correct[is_finite]
        )
    table, is_gap = outcomes.build_outcome_table(examples, regions, scores.error_mask), regions == "gap"
    control_scores = evaluator.score_examples(flat_params, examples[is_gap].cap_gap(data.max_gap))
    control_correct = np.full(len(examples), -1)
    control_correct[is_gap] = np.where(control_scores.is_nonfinite, -1, control_scores.is_correct)
    table["control_correct"] = control_correct
    if not is_finite.all():
        table["nonfinite"] = scores.is_nonfinite.astype(int)
        logger.warning(
            "%s: %s, on %d test strings. The regions that contain them have no accuracy.",
            run.directory.name,
            describe_nonfinite_logits(evaluator.find_first_nonfinite_position(flat_params, examples, scores)),
            scores.is_nonfinite.sum(),
        )

    def decode_prediction(index: int) -> str:
        # Up to the first error, the arg-max given the true prefix is the greedy completion.
        return vocabulary.decode_tokens(
            scores.predicted_tokens[index, : scores.error_mask[index].argmax() + 1]
        )

    return table, {
        "failures": outcomes.select_failures(examples, table[is_finite], decode_prediction),
        "baselines": outcomes.compute_baseline_accuracies(examples.to_texts(), regions),
    }


@functools.cache
def _get_package_versions(framework: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("ltd-jax", "jax", "jaxlib", "flax", "optax", "numpy", framework):
        # A checkout on PYTHONPATH has no distribution.
        if distributions := list(importlib.metadata.distributions(name=name)):
            versions[name] = distributions[0].version
    return versions
