"""`ltd-jax data` with a grid, and `ltd-jax score` on predictions for it."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import tiny

import ltd_jax
from ltd_jax.evaluation.evaluator import Evaluator

RUN = Path("w/runs/base-mine-seed0")
GRID_FLAGS = ["--gaps=1,9", "--lengths=2,4", "--paddings=1", "--count=6"]


def export_records(command, directory, *flags):
    command("data", tiny.CONFIG_FLAG, f"--out={directory}", *flags)
    return list(map(json.loads, Path(directory, "test.jsonl").read_text().splitlines()))


def score_records(command, directory, records, max_gap=5, name="mine", status=0):
    """Score a model that copies across at most `max_gap` letters, in prompts of at most 15 characters."""
    with open("predictions.jsonl", "w") as file:
        for record in reversed(records):
            _, target, gap, _ = re.split("[12]", record["prompt"])
            is_correct = len(gap) <= max_gap and len(record["prompt"]) <= 15
            print(json.dumps({"id": record["id"], "completion": target * is_correct}), file=file)
    arguments = [f"{directory}/test.jsonl", "predictions.jsonl", "--out=w", f"--name={name}"]
    return command("score", *arguments, status=status).err


def read_cells():
    return pd.read_csv(RUN / "grid.csv.gz")[
        ["length", "gap", "correct", "control_correct", "total"]
    ].values.tolist()


def test_exported_grid_has_the_strings_that_evaluate_scores(command, monkeypatch):
    command(tiny.CONFIG_FLAG, "--workdir=w", "--config.train.steps=4")
    texts, score_examples = [], Evaluator.score_examples

    def record_examples(self, flat_params, examples):
        texts.extend(examples.to_texts())
        return score_examples(self, flat_params, examples)

    monkeypatch.setattr(Evaluator, "score_examples", record_examples)
    command("evaluate", "w", *GRID_FLAGS)
    records = export_records(command, "grid", *GRID_FLAGS)
    assert [(record["prompt"], record["completion"]) for record in records] == texts
    records_by_id = {record["id"]: record for record in records}
    controls = [record for record in records if record["control_of"]]
    assert (len(records_by_id), len(controls)) == (36, 12)
    for control in controls:
        example = records_by_id[control["control_of"]]
        assert (example["gap"], control["gap"], control["completion"]) == (9, 3, example["completion"])
        assert sorted(control["prompt"]) == sorted(example["prompt"])

    files = tiny.read_all_files("w")
    score_records(command, "grid", records, name="lstm", status=2)
    assert tiny.read_all_files("w") == files


def test_grid_and_test_set_merge_in_either_order(command):
    exports = {"data": export_records(command, "data"), "grid": export_records(command, "grid", *GRID_FLAGS)}
    score_records(command, "data", exports["data"])
    outcomes = (RUN / "outcomes.csv.gz").read_bytes()
    assert "no scored test set" not in score_records(command, "grid", exports["grid"])
    assert read_cells() == [[2, 1, 6, 6, 6], [2, 9, 0, 6, 6], [4, 1, 6, 6, 6], [4, 9, 0, 0, 6]]
    assert (RUN / "outcomes.csv.gz").read_bytes() == outcomes
    expected = tiny.read_results("w")

    Path("w").rename("first_order")
    assert "no scored test set" in score_records(command, "grid", exports["grid"])
    assert len(pd.read_csv(RUN / "outcomes.csv.gz")) == 24
    score_records(command, "data", exports["data"])
    assert tiny.read_results("w") == expected


def test_grids_merge_and_conflicts_are_rejected(command):
    records = export_records(command, "grid", *GRID_FLAGS)
    score_records(command, "grid", records)
    score_records(command, "grid", records)
    files = tiny.read_all_files("w")
    assert "other results" in score_records(command, "grid", records, max_gap=9, status=2)
    other_records = export_records(command, "other", "--gaps=7", "--count=2", "--config.data.max_gap=2")
    assert "data.max_gap" in score_records(command, "other", other_records, status=2)
    assert tiny.read_all_files("w") == files

    larger_records = export_records(command, "larger", "--gaps=1,4", "--lengths=2", "--count=8")
    assert "do not match" in score_records(command, "grid", larger_records, status=2)
    score_records(command, "larger", larger_records)
    assert read_cells()[:3] == [[2, 1, 8, 8, 8], [2, 4, 8, 8, 8], [2, 9, 0, 6, 6]]


def test_incomplete_grid_is_rejected(command):
    records = export_records(command, "grid", *GRID_FLAGS)[:-1]
    Path("grid/test.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "gap9-5' or its control" in score_records(command, "grid", records, status=2)
    Path("grid/data.json").unlink()
    assert "data.json" in score_records(command, "grid", records, status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gaps=-1"], "--gaps"),
        (["--count=0"], "--count is 0"),
        (["--gaps=1", "--format=tfds"], "only as JSON Lines"),
        (["--gaps=2"], "Use another --out"),
        ([], "Use another --out"),
    ],
)
def test_invalid_grid_export_changes_nothing(command, flags, message):
    export_records(command, "grid", *GRID_FLAGS)
    files = tiny.read_all_files("grid")
    assert message in command("data", tiny.CONFIG_FLAG, "--out=grid", *flags, status=2).err
    assert tiny.read_all_files("grid") == files


def test_page_shows_a_grid_without_a_test_set(command, monkeypatch, tmp_path):
    score_records(command, "grid", export_records(command, "grid", "--gaps=5,9", "--lengths=2", "--count=6"))
    monkeypatch.undo()  # Restores the page, and the working directory.
    ltd_jax.compare(tmp_path / "w")
    assert "far_gap.png" in (tmp_path / "w/report/index.html").read_text()
