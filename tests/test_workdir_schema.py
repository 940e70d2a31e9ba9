"""The stored form of `config.json` and `summary.json`."""

import json
from pathlib import Path

import numpy as np
import pytest

from ltd_jax.config.schema import RunSettings
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import records, run_configs
from ltd_jax.workdir.schema import RunSummary, StoredConfig

FIXTURES = Path(__file__).parent / "workdirs"
FORMAT_2_RUN = FIXTURES / "format2/workdir/runs/base-lstm-train.optimizer=soap-seed0"


def test_config_is_rewritten_byte_for_byte(tmp_path):
    workdir = files.resolve_path(tmp_path)
    config = run_configs.read_config(files.resolve_path(FORMAT_2_RUN))
    run_configs.register_configs(workdir, {workdir / "run": config})
    assert (tmp_path / "run/config.json").read_bytes() == (FORMAT_2_RUN / "config.json").read_bytes()


def test_summaries_of_every_format_are_rewritten_byte_for_byte(tmp_path):
    paths = list(FIXTURES.rglob("summary.json"))
    assert paths
    for path in paths:
        summary = records.read_summary(files.resolve_path(path.parent))
        records.write_summary(files.resolve_path(tmp_path), summary)
        assert (tmp_path / "summary.json").read_bytes() == path.read_bytes()


def test_format_1_config_has_first_version_and_no_signature():
    config = run_configs.read_config(files.resolve_path(FIXTURES / "format1/workdir/runs/base-lstm-seed0"))
    assert (config.format_version, config.version, config.model_signature) == (1, "0.1.0", None)


def test_outside_config_keeps_its_key_order():
    config = StoredConfig(task="base", model="llm", kind="outside", data_checksum="0", settings=RunSettings())
    assert " ".join(config.to_json()) == (
        "format version task data_checksum model variant kind model_source task_source tuned settings "
        "model_signature"
    )


def test_numpy_floats_are_stored_as_floats():
    summary = RunSummary(baselines={"copy": {"in": np.float64(100)}})
    assert json.dumps(summary.to_json()["baselines"]) == '{"copy": {"in": 100.0}}'


@pytest.mark.parametrize(
    ("filename", "old", "new", "message"),
    [
        ("config.json", '"kind":', '"type":', "KeyError..kind"),
        ("config.json", '"task": "base"', '"task": []', "task: Input should be a valid string"),
        ("summary.json", '"tokens":', '"token_count":', "KeyError..tokens"),
        ("summary.json", '"parameters": 1496', '"parameters": "many"', "parameters: Input should be"),
        ("summary.json", '"step":', '"epoch":', "metrics.0: .*step must be a number"),
    ],
)
def test_missing_or_mistyped_key_is_reported_with_its_file(tmp_path, filename, old, new, message):
    (tmp_path / filename).write_text((FORMAT_2_RUN / filename).read_text().replace(old, new))
    read_file = run_configs.read_config if filename == "config.json" else records.read_summary
    with pytest.raises(UserError, match=f"{filename} does not match its schema .*{message}"):
        read_file(files.resolve_path(tmp_path))
