"""Scores predictions for an exported test file, in the same format as a trained run's results."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from etils import epath
from jaxtyping import Bool

from ltd_jax.config.schema import REGIONS, DataSettings
from ltd_jax.data import export
from ltd_jax.data.grid_cells import AXES
from ltd_jax.errors import UserError
from ltd_jax.evaluation import outcomes
from ltd_jax.evaluation.completions import read_completions
from ltd_jax.evaluation.prediction_files import Row, read_rows
from ltd_jax.runtime import files
from ltd_jax.tasks import answers, splits, vocabulary
from ltd_jax.tasks.examples import Examples, parse_prompt
from ltd_jax.tasks.splits import Regions
from ltd_jax.workdir import layout
from ltd_jax.workdir.schema import RunSummary

_TEST_FIELDS = ("id", "task", "prompt", "completion", "region")
_TEST_FILE_HINT = "Use a test.jsonl that ltd-jax data wrote."
_COMPLETION_PATTERN = re.compile("[a-zA-Z]*2")
_MAX_STORED_PREDICTION_LENGTH = 200
GRID_CHECKSUM_PREFIX = "grid-"  # Marks a run whose outcomes are a grid's examples, for lack of a test set.


@dataclass(frozen=True, eq=False)
class ExternalResult:
    """The results for one task. `outcomes` and `summary` are the contents of a run's files."""

    task: str
    settings: DataSettings
    data_checksum: str
    outcomes: pd.DataFrame
    summary: RunSummary
    grid: pd.DataFrame | None = None  # For an exported grid, the rows of grid.csv.gz.


def score_predictions(
    test_path: epath.Path, predictions_path: epath.Path, id_field: str, completion_field: str | None
) -> list[ExternalResult]:
    """Score the predictions in `predictions_path`, and return a result for each task in `test_path`.

    `id_field` and `completion_field` are as in `read_completions`.

    Raises:
        UserError: either file is malformed, or the predictions are ambiguous or for another test file.
    """
    test_rows = _read_test_rows(test_path)
    predictions = read_completions(predictions_path, test_rows, id_field, completion_field)
    results = []
    for task_name in dict.fromkeys(row["task"] for row in test_rows):
        is_in_task = [row["task"] == task_name for row in test_rows]
        task_rows = list(itertools.compress(test_rows, is_in_task))
        task_predictions = list(itertools.compress(predictions, is_in_task))
        score = _score_grid if export.CONTROL_FIELD in task_rows[0] else _score_task
        results.append(score(task_name, task_rows, task_predictions, test_path))
    return results


def _read_test_rows(path: epath.Path) -> list[Row]:
    rows = read_rows(path, _TEST_FIELDS, _TEST_FILE_HINT)
    if not rows or len({row["id"] for row in rows}) < len(rows):
        raise UserError(f"{path} is empty or has a duplicate id. {_TEST_FILE_HINT}")
    for row in rows:
        if row["region"] not in REGIONS or not _COMPLETION_PATTERN.fullmatch(row["completion"]):
            raise UserError(
                f"{path}: {row['id']!r:.60} has an invalid region or completion. {_TEST_FILE_HINT}"
            )
    return rows


def _parse_examples(rows: Sequence[Row]) -> tuple[Examples, Regions]:
    examples = Examples.from_texts([row["prompt"] for row in rows], [row["completion"] for row in rows])
    return examples, np.array([row["region"] for row in rows])


def _score_task(
    task_name: str, test_rows: Sequence[Row], predictions: Sequence[str], test_path: epath.Path
) -> ExternalResult:
    examples, regions = _parse_examples(test_rows)
    settings, data_checksum = _identify_data(task_name, examples, regions, test_path.parent)
    return score_completions(task_name, settings, data_checksum, examples, regions, predictions)


def _score_grid(
    task_name: str, test_rows: Sequence[Row], predictions: Sequence[str], test_path: epath.Path
) -> ExternalResult:
    """The result's outcomes are the grid's examples without their controls."""
    manifest_path = test_path.parent / export.MANIFEST_FILE
    if not manifest_path.exists():
        raise UserError(
            f"{test_path} is a grid, whose training ranges are in {manifest_path}. Restore that file."
        )
    with layout.wrap_schema_errors(manifest_path):
        settings = DataSettings.from_dict(files.read_json(manifest_path)["settings"])
    pairs = list(zip(test_rows, predictions, strict=True))
    is_control_correct = {
        row[export.CONTROL_FIELD]: row["completion"] == text
        for row, text in pairs
        if row.get(export.CONTROL_FIELD)
    }
    pairs = [(row, text) for row, text in pairs if not row.get(export.CONTROL_FIELD)]
    long_gap_ids = {row["id"] for row, _ in pairs if len(parse_prompt(row["prompt"])[2]) > settings.max_gap}
    if unpaired_ids := long_gap_ids ^ is_control_correct.keys():
        raise UserError(
            f"{test_path} lacks the example {min(unpaired_ids)!r:.60} or its control. Keep or remove both, "
            f"and keep the {export.MANIFEST_FILE} that was exported with them."
        )
    rows, row_predictions = zip(*pairs, strict=True)
    examples, regions = _parse_examples(rows)
    settings = dataclasses.replace(
        settings,
        test_size=len(examples),
        test_gap=max(int(examples.gap.max()), settings.max_gap + 1),
        test_length=max(int(examples.length.max()), settings.max_length + 1),
    )
    checksum = GRID_CHECKSUM_PREFIX + splits.compute_checksum(examples)
    result = score_completions(task_name, settings, checksum, examples, regions, row_predictions)
    control_correct = [is_control_correct.get(row["id"], row["completion"] == text) for row, text in pairs]
    cells = (
        result.outcomes.assign(total=1, control_correct=control_correct)
        .groupby(AXES, as_index=False)[["correct", "total", "control_correct"]]
        .sum()
    )
    return dataclasses.replace(result, grid=cells.assign(nonfinite_position=-1))


def score_completions(
    task_name: str,
    settings: DataSettings,
    data_checksum: str,
    examples: Examples,
    regions: Regions,
    predictions: Sequence[str],
) -> ExternalResult:
    """Compare `predictions`, each with its closing `2`, with the completions of `examples`."""
    texts = examples.to_texts()
    prompts, completions = zip(*texts, strict=True)
    outcome_table = outcomes.build_outcome_table(
        examples, regions, _build_error_mask(completions, predictions)
    )
    if task_name == "dyck":
        targets = [parse_prompt(prompt)[1] for prompt in prompts]
        outcome_table["valid_repair"] = _is_valid_dyck_repair(targets, predictions).astype(int)
    failures = outcomes.select_failures(
        examples, outcome_table, lambda index: predictions[index][:_MAX_STORED_PREDICTION_LENGTH]
    )
    summary = RunSummary(failures=failures, baselines=outcomes.compute_baseline_accuracies(texts, regions))
    return ExternalResult(task_name, settings, data_checksum, outcome_table, summary)


def _build_error_mask(
    completions: Sequence[str], predictions: Sequence[str]
) -> Bool[np.ndarray, "count completion_length"]:
    """Mark each character of `completions` that its prediction gets incorrect or omits."""
    error_mask = np.zeros((len(completions), max(map(len, completions))), bool)
    for mask_row, completion, prediction in zip(error_mask, completions, predictions, strict=True):
        pairs = itertools.zip_longest(completion, prediction[: len(completion)])
        mask_row[: len(completion)] = [expected != actual for expected, actual in pairs]
    return error_mask


def _is_valid_dyck_repair(targets: Sequence[str], predictions: Sequence[str]) -> Bool[np.ndarray, " count"]:
    """Whether each prediction is any Dyck word that one insertion makes of its target."""
    lengths = np.array(list(map(len, targets)))
    is_candidate = np.array([bool(_COMPLETION_PATTERN.fullmatch(text)) for text in predictions])
    is_candidate &= np.array(list(map(len, predictions))) == lengths + 2  # The insertion and the closing 2.
    is_valid = np.zeros(len(targets), bool)
    for length in np.unique(lengths[is_candidate]):
        rows = np.flatnonzero(is_candidate & (lengths == length)).tolist()
        words = vocabulary.encode_texts([predictions[row][:-1] for row in rows])
        target_tokens = vocabulary.encode_texts([targets[row] for row in rows])
        is_valid[rows] = answers.is_dyck_word(words) & answers.is_one_insertion(target_tokens, words)
    return is_valid


def _identify_data(
    task_name: str, examples: Examples, regions: Regions, export_directory: epath.Path
) -> tuple[DataSettings, str]:
    """Return the data settings and checksum. A subset of an export never gets the full export's checksum."""
    test_checksum, manifest_path = splits.compute_checksum(examples), export_directory / export.MANIFEST_FILE
    if manifest_path.exists():
        manifest = files.read_json(manifest_path)
        with layout.wrap_schema_errors(manifest_path):
            settings = DataSettings.from_dict(manifest["settings"])
            stored_checksums = manifest["checksums"].get(task_name, {})
            if stored_checksums.get("test") == test_checksum:
                return settings, stored_checksums["data"]
        if (splits.get_regions(examples, settings) == regions).all():
            return dataclasses.replace(settings, test_size=len(examples)), test_checksum
    return _infer_settings(examples, regions), test_checksum


def _infer_settings(examples: Examples, regions: Regions) -> DataSettings:
    """Infer the ranges from the test examples, when no manifest describes them."""
    return DataSettings(
        train_size=0,
        validation_size=0,
        test_size=len(examples),
        max_padding=int(examples.padding.max()),
        max_gap=int(examples.gap[np.isin(regions, ["in", "length"])].max(initial=0)),
        max_length=int(examples.length[np.isin(regions, ["in", "gap"])].max(initial=0)),
        test_gap=int(examples.gap.max()),
        test_length=int(examples.length.max()),
    )
