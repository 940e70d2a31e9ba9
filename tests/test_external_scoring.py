"""`ltd-jax score` on predictions for a file that `ltd-jax data` exported."""

import json
from pathlib import Path

import pandas as pd
import pytest
import tiny
from etils import epath
from reference_tasks import is_dyck_word, list_repairs

from ltd_jax.cli import commands
from ltd_jax.errors import UserError
from ltd_jax.evaluation import external_scoring
from ltd_jax.tasks.examples import parse_prompt


def read_jsonl(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def write_jsonl(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def export_test_records(command, *flags):
    command("data", tiny.CONFIG_FLAG, "--out=data", *flags)
    return read_jsonl("data/test.jsonl")


def score_completions(command, ids_and_completions, *flags, status=0):
    write_jsonl(
        "external.jsonl", ({"id": row_id, "completion": text} for row_id, text in ids_and_completions)
    )
    return command("score", "data/test.jsonl", "external.jsonl", "--out=w", *flags, status=status)


@pytest.fixture(scope="module")
def export_paths(tmp_path_factory):
    """The test files of two exports with the same ids and different strings."""
    directories = [tmp_path_factory.mktemp("export") for _ in range(2)]
    for seed, directory in enumerate(directories):
        arguments = ["data", tiny.CONFIG_FLAG, f"--out={directory}", f"--config.data.seed={seed}"]
        assert commands.run_command(arguments) == 0
    return [epath.Path(directory / "test.jsonl") for directory in directories]


@pytest.fixture
def compute_accuracy(export_paths, tmp_path):
    """Scores `make_prediction(record)`, for each record of export `export_index`, against export 0."""

    def score_predictions(make_prediction, completion_field=None, export_index=0, as_csv=False):
        table = pd.DataFrame(map(make_prediction, read_jsonl(export_paths[export_index])))
        path = epath.Path(tmp_path / "predictions")
        path.write_text(table.to_csv() if as_csv else table.to_json(orient="records", lines=True))
        [result] = external_scoring.score_predictions(export_paths[0], path, "id", completion_field)
        return 100 * result.outcomes["correct"].mean()

    return score_predictions


def test_completions_of_trained_run_reproduce_its_scores(command):
    records = export_test_records(command, "--config.task=odd")
    command(tiny.CONFIG_FLAG, "--workdir=w", "--config.task=odd", "--config.train.steps=300")
    completions = command("complete", "w", *(record["prompt"] for record in records)).out.split()
    ids_and_completions = list(zip((record["id"] for record in records), completions, strict=True))
    score_completions(command, reversed(ids_and_completions))
    correct_counts = pd.read_csv("w/results.csv").groupby("model")["correct"].agg(list)
    assert correct_counts["external"] == correct_counts["lstm"]
    assert sum(correct_counts["lstm"]) > 0


def test_scoring_is_case_sensitive_and_closing_marker_is_optional(command):
    edits_by_region = {
        "in": lambda completion: completion,
        "gap": lambda completion: completion[:-1],
        "length": str.swapcase,
        "both": lambda completion: completion[:-1] + "a2",
    }
    records = export_test_records(command)
    score_completions(
        command,
        [(record["id"], edits_by_region[record["region"]](record["completion"])) for record in records],
    )
    correct_counts = pd.read_csv("w/results.csv").set_index("region")["correct"].to_dict()
    assert correct_counts == {"in": 20, "gap": 20, "length": 0, "both": 0, "ood": 20}

    error = score_completions(command, [(record["id"], "") for record in records], status=2).err
    assert "other results" in error


def test_dyck_outcomes_record_any_valid_repair(command):
    records = export_test_records(command, "--config.task=dyck")
    leftmost_repairs = [
        list_repairs(parse_prompt(record["prompt"])[1], is_dyck_word)[0] for record in records
    ]
    completions = ["aaaaaa", *leftmost_repairs[1:]]
    score_completions(command, zip((record["id"] for record in records), completions, strict=True))
    outcomes = pd.read_csv("w/runs/dyck-external-seed0/outcomes.csv.gz")
    assert outcomes["valid_repair"].tolist() == [0] + [1] * 79
    assert outcomes["correct"].sum() < 70


def test_missing_unknown_and_repeated_ids_are_reported(command):
    ids = [record["id"] for record in export_test_records(command)]
    error = score_completions(
        command, [(row_id, "a") for row_id in [*ids[2:], ids[5], "other"]], status=2
    ).err
    assert "2 missing (such as 'base-test-0')" in error and "1 unknown" in error and "1 repeated" in error
    assert not Path("w").exists()


def test_name_is_sanitized_for_paths_and_spreadsheets(command):
    records = export_test_records(command)
    score_completions(command, [(record["id"], "") for record in records], "--name==1+../../../up")
    assert {path.name for path in Path().iterdir()} == {"data", "external.jsonl", "w"}
    assert not pd.read_csv("w/results.csv")["model"][0].startswith("=")


@pytest.mark.parametrize("seed", ["1e30", "-1", "4294967296"])
def test_out_of_range_seed_is_rejected_before_writing(command, seed):
    error = command("score", "test.jsonl", "external.jsonl", "--out=w", f"--seed={seed}", status=2).err
    assert "seed is" in error and "from 0 to" in error
    assert not Path("w").exists()


@pytest.mark.parametrize(
    ("output_fields", "completion_field", "as_csv"),
    [
        ({"prediction": ""}, "prediction", False),
        ({"Antwort": "ZZ"}, "antwort", False),
        ({"result": {"texts": ["ZZ"]}}, "result.texts.0", False),
        ({"output": ""}, "output", True),
        ({"output": "2"}, "output", True),
    ],
)
def test_retained_answer_key_requires_completion_field(
    compute_accuracy, output_fields, completion_field, as_csv
):
    def make_prediction(record):
        return record | output_fields

    message = f'"completion".*"{completion_field}".*--completion-field={completion_field}'
    with pytest.raises(UserError, match=message):
        compute_accuracy(make_prediction, as_csv=as_csv)
    assert compute_accuracy(make_prediction, completion_field, as_csv=as_csv) == 0
    assert compute_accuracy(make_prediction, "completion", as_csv=as_csv) == 100


@pytest.mark.parametrize("as_csv", [False, True])
def test_unambiguous_extra_fields_are_accepted(compute_accuracy, as_csv):
    assert compute_accuracy(lambda record: record | {"seconds": 0.5}, as_csv=as_csv) == 100

    def make_prediction(record):
        completion = "" if record["region"] == "both" else record["completion"]
        return record | {"model": "external", "completion": completion}

    assert compute_accuracy(make_prediction, as_csv=as_csv) == 75


@pytest.mark.parametrize(
    ("template", "expected_accuracy", "expected_warning"),
    [
        (" {answer}2\n", 100, ""),
        ("{answer}2<|endoftext|>", 100, "after the first 2 in 80 of 80"),
        ("{answer}</s><pad>", 100, "end-of-text token in 80 of 80"),
        ("{answer}2\nb1a1b2a2", 100, "after the first 2 in 80 of 80"),
        ("{prompt}{answer}2", 100, "echo of the prompt in 80 of 80"),
        ("<s>{prompt} {answer}", 100, "echo of the prompt in 80 of 80"),
        ("Z{prompt}Z2\n{prompt}{answer}2\n{prompt}Z2", 100, "echo of the prompt in 80 of 80"),
        ("Z2\n{prompt}{answer}2", 0, "after the first 2 in 80 of 80"),
        ("{prompt}", 0, "echo of the prompt in 80 of 80"),
        ("{answer}Z2", 0, ""),
        ("{answer}!2", 0, "80 of 80 completions contain non-letter characters"),
    ],
)
def test_output_is_trimmed_to_first_answer(
    compute_accuracy, capsys, template, expected_accuracy, expected_warning
):
    def make_prediction(record):
        return {"id": record["id"], "completion": template.format(answer=record["completion"][:-1], **record)}

    capsys.readouterr()
    assert compute_accuracy(make_prediction) == expected_accuracy
    stderr = capsys.readouterr().err
    assert expected_warning in stderr if expected_warning else not stderr


@pytest.mark.parametrize(
    "get_prompt_fields",
    [
        lambda record: {"prompt": record["prompt"]},
        lambda record: {"doc": record},
        lambda record: {"input": record["prompt"]},
        lambda record: {"prompt": f"Complete.\n1 a 1 2 a 2\n{' '.join(record['prompt'])}"},
        lambda record: {"completion": record["prompt"] + record["completion"]},
    ],
)
def test_predictions_for_another_export_are_rejected(compute_accuracy, get_prompt_fields):
    def make_prediction(record):
        return {"id": record["id"], "completion": record["completion"][:-1]} | get_prompt_fields(record)

    assert compute_accuracy(make_prediction) == 100
    with pytest.raises(UserError, match="The prompts in .* do not match the test file"):
        compute_accuracy(make_prediction, export_index=1)


@pytest.mark.parametrize(
    ("make_prediction", "flags"),
    [
        (
            lambda record: {"doc_id": 0, "doc": record, "filtered_resps": [record["completion"]]},
            ["--id-field=doc.id", "--completion-field=filtered_resps.0"],
        ),
        (
            lambda record: {
                "id": "0",
                "custom_id": record["id"],
                "choices": [{"Text": record["completion"]}],
            },
            ["--id-field=custom_id", "--completion-field=choices.0.Text"],
        ),
    ],
)
def test_field_flags_select_nested_fields(command, export_paths, make_prediction, flags):
    test_path = export_paths[0]
    write_jsonl("external.jsonl", map(make_prediction, read_jsonl(test_path)))
    error = command("score", test_path, "external.jsonl", "--out=w", status=2).err
    assert "--id-field" in error and "--completion-field" in error
    command("score", test_path, "external.jsonl", "--out=w", *flags)
    assert set(pd.read_csv("w/results.csv")["accuracy"]) == {100}
