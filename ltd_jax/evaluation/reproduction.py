"""Whether a model's code, given a run's stored parameters, reproduces the run's stored results."""

import math
from typing import Any

import jax
import numpy as np
from etils import epath

from ltd_jax.evaluation.evaluator import Evaluator, get_shared_evaluator
from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.examples import Examples
from ltd_jax.workdir import layout, records, weights
from ltd_jax.workdir.schema import RunSummary
from ltd_jax.workdir.validation import get_best_metrics

_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 2e-6


def has_stored_results(run_directory: epath.Path) -> bool:
    return all((run_directory / name).exists() for name in (layout.WEIGHTS_FILE, layout.SUMMARY_FILE))


def reproduces_results(
    model: FlatModel, run_directory: epath.Path, seed: int, validation: Examples | None
) -> bool | None:
    """`reproduces_summary` for a run's stored weights and summary. None if it lacks either."""
    if not has_stored_results(run_directory):
        return None
    summary = records.read_summary(run_directory)
    best_params = model.encode_params(weights.read_weights(run_directory))
    return best_params is not None and reproduces_summary(model, best_params, summary, seed, validation)


def reproduces_summary(
    model: FlatModel, best_params: FlatParams, summary: RunSummary, seed: int, validation: Examples | None
) -> bool | None:
    """Compare the best validation loss or, without `validation`, the stored failures; else None."""
    if len(best_params) != model.flat_size:
        return False
    best_metrics = get_best_metrics(summary.metrics)
    if best_metrics is None:  # Before the first validation, the best parameters are the initial ones.
        return np.allclose(
            best_params, model.init_flat_params(seed), _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE
        )
    evaluator = get_shared_evaluator(model, jax.local_devices()[0])
    if validation is None:
        return _reproduces_failures(evaluator, best_params, summary.failures) if summary.failures else None
    loss = evaluator.score_examples(best_params, validation).loss.sum() / validation.completion_length.sum()
    return math.isclose(
        loss, best_metrics["validation_loss"], rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE
    )


def _reproduces_failures(
    evaluator: Evaluator, best_params: FlatParams, failures: list[dict[str, Any]]
) -> bool:
    examples = Examples.from_texts(
        *([failure[key] for failure in failures] for key in ("prompt", "completion"))
    )
    predictions = map(
        vocabulary.decode_tokens, evaluator.score_examples(best_params, examples).predicted_tokens
    )
    return all(map(str.startswith, predictions, (failure["predicted"] for failure in failures)))
