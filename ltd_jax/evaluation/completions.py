"""Extracts one completion per test example from a prediction file, and rejects ambiguous files."""

import collections
import logging
import re
from collections.abc import Sequence

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.evaluation.prediction_files import Row, normalize_field_name, read_rows
from ltd_jax.tasks.examples import PROMPT_PATTERN

_logger = logging.getLogger(__name__)

_FIELD_HINT = (
    "Specify the fields to read with --id-field and --completion-field, "
    "such as --id-field=doc.id --completion-field=filtered_resps.0."
)
# Omits the padding, with which a search would take quadratic time.
_PROMPT_SUFFIX_PATTERN = re.compile("1[a-zA-Z]+1[a-zA-Z]*2")
_ANSWER_PATTERN = re.compile("[a-zA-Z]*")
_END_TOKEN_PATTERN = re.compile(r"<\|(endoftext|im_end|eot_id|end_of_text|end)\|>|</s>|<(eos|end_of_turn)>")


def read_completions(
    path: epath.Path, test_rows: Sequence[Row], id_field: str, completion_field: str | None
) -> list[str]:
    """Read the predicted completion, with its closing `2`, for each of `test_rows`. Logs what it trims.

    Args:
        path: The prediction file.
        test_rows: The records of the exported test file.
        id_field: The column name or dotted JSON path of the id.
        completion_field: Likewise for the model's output. None reads "completion", unless that field appears
            to be the export's own answer key.

    Raises:
        UserError: the file is malformed or ambiguous, or its ids or prompts differ from those of `test_rows`.
    """
    id_field = normalize_field_name(id_field)
    output_field = normalize_field_name(completion_field or "completion")
    if id_field == output_field:
        raise UserError(f"--id-field and --completion-field are both {output_field!r}. {_FIELD_HINT}")
    rows = _align_rows(path, read_rows(path, (id_field, output_field), _FIELD_HINT), test_rows, id_field)
    _check_prompts(path, rows, test_rows, output_field)
    if not completion_field:
        _check_not_answer_key(path, rows, test_rows, id_field)

    answers, edit_counts = [], collections.Counter[str]()
    for row, test_row in zip(rows, test_rows, strict=True):
        answer, edits = extract_answer(row[output_field], test_row["prompt"])
        answers.append(answer)
        edit_counts.update(edits)
    completions = [f"{answer}2" for answer in answers]
    if _are_prompts(completions):  # The outputs echo prompts other than those of `test_rows`.
        raise _make_prompt_mismatch_error(path, output_field, completions[0], test_rows[0])

    for edit, count in edit_counts.items():
        _logger.warning("%s: %s in %s of %s completions.", path, edit, f"{count:,}", f"{len(rows):,}")
    if malformed := [answer for answer in answers if not _ANSWER_PATTERN.fullmatch(answer)]:
        _logger.warning(
            "%s: %s of %s completions contain non-letter characters, such as %.60r, and count as incorrect.",
            path,
            f"{len(malformed):,}",
            f"{len(rows):,}",
            malformed[0],
        )
    return completions


def extract_answer(output: str, prompt: str) -> tuple[str, list[str]]:
    """Return the answer in a model's `output`, without its closing `2`, and a description of each edit."""
    edits = []
    # An echo may follow a start token or few-shot examples. After a well-formed answer it is a continuation.
    if not _ANSWER_PATTERN.fullmatch(output.partition("2")[0]):
        echo_start = output.find(prompt)
        while echo_start > 0 and output[echo_start - 1].isalpha():  # Skip the suffix of a longer prompt.
            echo_start = output.find(prompt, echo_start + 1)
        if echo_start >= 0:
            output = output[echo_start + len(prompt) :]
            edits.append("removed an echo of the prompt")
    answer, _, continuation = output.partition("2")
    if end_token := _END_TOKEN_PATTERN.search(answer):
        answer = answer[: end_token.start()]
        edits.append("truncated at an end-of-text token")
    elif continuation:
        edits.append("removed the text after the first 2")
    return answer.strip(), edits


def _align_rows(path: epath.Path, rows: Sequence[Row], test_rows: Sequence[Row], id_field: str) -> list[Row]:
    """Sort `rows` into the order of `test_rows`. Every id must occur exactly once."""
    id_counts = collections.Counter(row[id_field] for row in rows)
    expected_ids = dict.fromkeys(test_row["id"] for test_row in test_rows)
    invalid_ids = {
        "missing": [row_id for row_id in expected_ids if row_id not in id_counts],
        "unknown": [row_id for row_id in id_counts if row_id not in expected_ids],
        "repeated": [row_id for row_id, count in id_counts.items() if count > 1],
    }
    if errors := [
        f"{len(ids):,} {kind} (such as {ids[0]!r:.60})" for kind, ids in invalid_ids.items() if ids
    ]:
        hint = f" {_FIELD_HINT}" if len(invalid_ids["missing"]) == len(expected_ids) else ""
        raise UserError(
            f"The ids in {path} do not match the test file: {', '.join(errors)}. "
            f"Provide exactly one prediction for each of its ids.{hint}"
        )
    rows_by_id = {row[id_field]: row for row in rows}
    return [rows_by_id[row_id] for row_id in expected_ids]


def _check_prompts(
    path: epath.Path, rows: Sequence[Row], test_rows: Sequence[Row], output_field: str
) -> None:
    """Reject predictions for another export, which has the same ids and different prompts."""
    for field in _list_fields(rows):
        if field == output_field:
            continue
        texts = ["".join((row.get(field) or "").split()) for row in rows]
        if field.rpartition(".")[2] != "prompt" and not _are_prompts(texts):
            continue
        for text, test_row in zip(texts, test_rows, strict=True):
            # The text may wrap the prompt in instructions or examples. Other formats cannot be checked.
            if test_row["prompt"] not in text and _PROMPT_SUFFIX_PATTERN.search(text):
                raise _make_prompt_mismatch_error(path, field, text, test_row)


def _are_prompts(texts: Sequence[str]) -> bool:
    """Whether every text is a well-formed prompt. A constant that resembles one does not count."""
    return all(map(PROMPT_PATTERN.fullmatch, texts)) and len(set(texts)) > 1


def _make_prompt_mismatch_error(path: epath.Path, field: str, actual: str, test_row: Row) -> UserError:
    return UserError(
        f'The prompts in {path} do not match the test file: for {test_row["id"]!r:.60}, "{field}" has '
        f"{actual[-60:]!r} and the test file has {test_row['prompt'][-60:]!r}. "
        "Use the test.jsonl from which these predictions were generated."
    )


def _check_not_answer_key(
    path: epath.Path, rows: Sequence[Row], test_rows: Sequence[Row], id_field: str
) -> None:
    """Reject a copy of the test records that has the model's output in an additional field."""
    if any(
        row["completion"] != test_row["completion"] for row, test_row in zip(rows, test_rows, strict=True)
    ):
        return
    candidate_fields = [
        field
        for field in _list_fields(rows)
        if field not in (*test_rows[0], id_field)
        # An all-null field is an empty output only in a copied record; elsewhere it is like `"error": null`.
        and ("prompt" in rows[0] or any(row.get(field) is not None for row in rows))
    ]
    if candidate_fields:
        quoted_fields = ", ".join(f'"{field}"' for field in candidate_fields)
        raise UserError(
            f'{path} is ambiguous: every "completion" equals the answer key, and the output could be in '
            f"{quoted_fields:.200}. Specify the field to score: --completion-field={candidate_fields[0]}, "
            "or --completion-field=completion if all are correct."
        )


def _list_fields(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(field for row in rows for field in row))
