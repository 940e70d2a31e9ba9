"""Builds a run's stored test results: the outcome table, sample failures and baseline accuracies."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from ltd_jax.config.schema import REGIONS
from ltd_jax.tasks.examples import Examples, parse_prompt
from ltd_jax.tasks.splits import Regions

_MAX_FAILURES_PER_REGION = 3


def build_outcome_table(
    examples: Examples, regions: Regions, error_mask: Bool[np.ndarray, "count completion_length"]
) -> pd.DataFrame:
    """Build the rows of outcomes.csv.gz. `error_mask` marks the incorrect tokens of each completion."""
    has_error = error_mask.any(axis=1)
    return pd.DataFrame(
        {
            "id": np.arange(len(examples)),
            "region": regions,
            "padding": examples.padding,
            "gap": examples.gap,
            "length": examples.length,
            "completion_length": examples.completion_length,
            "correct": (~has_error).astype(int),
            "correct_tokens": examples.completion_length - error_mask.sum(axis=1),
            "first_error": np.where(has_error, error_mask.argmax(axis=1), -1),
        }
    )


def select_failures(
    examples: Examples, outcome_table: pd.DataFrame, get_prediction: Callable[[int], str]
) -> list[dict[str, Any]]:
    """Select the first incorrect examples of each region, for `failures` in summary.json.

    Args:
        examples: The test split.
        outcome_table: Any subset of the rows from `build_outcome_table`.
        get_prediction: Maps an index into `examples` to the predicted completion.
    """
    failures = outcome_table[outcome_table["correct"] == 0].groupby("region").head(_MAX_FAILURES_PER_REGION)
    indices = failures["id"].to_numpy()
    rows = zip(
        indices.tolist(),
        examples[indices].to_texts(),
        failures["region"],
        failures["first_error"].tolist(),
        strict=True,
    )
    return [
        {
            "region": region,
            "prompt": prompt,
            "completion": completion,
            "predicted": get_prediction(index),
            "first_error": first_error,
        }
        for index, (prompt, completion), region, first_error in rows
    ]


def _select_unique_letters(target: str) -> str:
    return "".join(letter for letter, count in collections.Counter(target).items() if count == 1)


# The keys are stored in summary.json.
BASELINE_RULES: dict[str, Callable[[str], str]] = {
    "copy": lambda target: target,
    "reverse": lambda target: target[::-1],
    "letters seen once": _select_unique_letters,
    "first half": lambda target: target[: len(target) // 2],
}


def compute_baseline_accuracies(
    texts: Sequence[tuple[str, str]], regions: Regions
) -> dict[str, dict[str, float]]:
    """Score task-independent rules on (prompt, completion) `texts`. Returns percent by rule and region."""
    targets_and_answers = [(parse_prompt(prompt)[1], completion[:-1]) for prompt, completion in texts]
    region_masks = {region: regions == region for region in REGIONS} | {"ood": regions != "in"}
    accuracies = {}
    for rule_name, rule in BASELINE_RULES.items():
        is_correct = np.array([rule(target) == answer for target, answer in targets_and_answers])
        accuracies[rule_name] = {
            region: float(100 * is_correct[mask].mean())
            for region, mask in region_masks.items()
            if mask.any()
        }
    return accuracies
