"""End-to-end studies: output, extending a workdir, sweeps, time limits and conflicting settings."""

import json
import shutil
import socket
from pathlib import Path

import pandas as pd
import pytest
import tiny

import ltd_jax
from ltd_jax.training import trainer


@pytest.fixture
def trained_run_names(monkeypatch):
    """The name of each run that is trained."""
    run_names, train = [], trainer.Trainer.train

    def record_and_train(self, target_step):
        run_names.extend(run.directory.name for run in self.runs)
        return train(self, target_step)

    monkeypatch.setattr(trainer.Trainer, "train", record_and_train)
    return run_names


def test_cli_logs_plan_and_writes_results_and_report(tmp_path):
    output = tiny.wait_for_exit(
        tiny.start_cli("--config.model.name=lstm,lstm_attention", page=True, cwd=tmp_path)
    )
    assert [line.split()[0] for line in output.err.splitlines()[:5]] == [
        *("Device:", "Precision:", "Runs:", "Seeds:", "Workdir:")
    ]
    assert "tokens/s" in output.err and "\r" not in output.err
    assert output.out.startswith("Causes and limits") and "lstm_attention" in output.out
    results = pd.read_csv(tmp_path / "runs/tiny/results.csv")
    expected_columns = "task model seed region correct total accuracy parameters status tokens"
    assert " ".join(results.columns) == expected_columns
    assert results["total"].tolist() == [20, 20, 20, 20, 60] * 2
    assert "lstm_attention" in (tmp_path / "runs/tiny/report/index.html").read_text()


def test_extended_workdir_trains_only_new_runs_and_matches_single_study(command, trained_run_names):
    command(tiny.CONFIG_FLAG, "--workdir=extended", "--config.seeds=2")
    extension_flags = ["--config.seeds=3", "--config.task=base,rev"]
    trained_run_names.clear()
    command(tiny.CONFIG_FLAG, "--workdir=extended", *extension_flags)
    assert sorted(trained_run_names) == [
        "base-lstm-seed2",
        "rev-lstm-seed0",
        "rev-lstm-seed1",
        "rev-lstm-seed2",
    ]
    command(tiny.CONFIG_FLAG, "--workdir=expected", *extension_flags, "--config.train.checkpoint_every=3")
    assert tiny.read_results("extended") == tiny.read_results("expected")
    trained_run_names.clear()
    command(tiny.CONFIG_FLAG, "--workdir=extended", "--config.model.name=lstm,lstm_attention")
    assert trained_run_names == ["base-lstm_attention-seed0"]
    assert len(pd.read_csv("extended/results.csv")) == 7 * 5


def test_changed_setting_is_rejected_with_key_and_both_values(command):
    command(tiny.CONFIG_FLAG, "--workdir=w")
    original_files = tiny.read_all_files("w")
    for flags, message in [
        (["--config.train.steps=21"], "train.steps is 20 in its run base-lstm-seed0 and 21 now"),
        (["--config.train.learning_rate=0.5", "--config.seed=1"], "train.learning_rate is 0.02"),
        (["--config.data.seed=1", "--config.task=rev"], "data.seed is 0"),
    ]:
        assert message in " ".join(command(tiny.CONFIG_FLAG, "--workdir=w", *flags, status=2).err.split())
    assert tiny.read_all_files("w") == original_files


def test_directory_with_unrelated_results_is_not_modified(command):
    Path("results.csv").write_text("user data")
    assert "is not a workdir" in command(tiny.CONFIG_FLAG, "--workdir=.", status=2).err
    assert [path.read_text() for path in Path().iterdir()] == ["user data"]


def test_python_api_returns_dataframes_without_network_access(tmp_path, no_page, monkeypatch):
    connection_attempts = []
    for owner, name in [(socket.socket, "connect"), (socket, "getaddrinfo")]:
        monkeypatch.setattr(owner, name, lambda *address: connection_attempts.append(address))
    config = tiny.get_config()
    config.train.weight_decay = [0, 0.1]
    results = ltd_jax.run(config, tmp_path)
    assert len(results.runs) == 2 and len(results.examples) == 160
    assert "train.weight_decay=0.1" in results._repr_html_()
    assert repr(ltd_jax.run(config, tmp_path)) == repr(results)
    assert results.is_complete and "Incomplete" not in repr(results)
    assert not connection_attempts


def test_time_limit_saves_every_step_and_resume_matches_uninterrupted_run(command, step_clock):
    output = command(tiny.CONFIG_FLAG, "--workdir=w", "--config.train.minutes=7.5", status=75)
    stop_step = step_clock()
    # The chunk in progress ends by the validation at step 10, and at most one more step precedes the save.
    assert 8 <= stop_step <= 11
    assert tiny.get_checkpoint_steps("w/runs/base-lstm-seed0")[-1] == stop_step
    assert f"Saved: base-lstm-seed0 at step {stop_step}." in output.err

    # The limit applies per command, so the remaining steps fit within it.
    output = command(tiny.CONFIG_FLAG, "--workdir=w", "--config.train.minutes=15")
    assert f"Resuming base-lstm-seed0 at step {stop_step}." in output.err
    assert step_clock() == 20
    command(tiny.CONFIG_FLAG, "--workdir=expected")
    assert tiny.read_results("w") == tiny.read_results("expected")


def test_time_limit_that_expires_before_training_saves_nothing(command):
    output = command(tiny.CONFIG_FLAG, "--workdir=w", "--config.train.minutes=1e-6", status=75)
    assert "Nothing new" in output.err
    command(tiny.CONFIG_FLAG, "--workdir=w")


def test_results_merge_without_checkpoints(command):
    command(tiny.CONFIG_FLAG, "--workdir=a")
    command(tiny.CONFIG_FLAG, "--workdir=b", "--config.seed=1")
    command(tiny.CONFIG_FLAG, "--workdir=c", "--config.seed=2", "--config.data.seed=1")
    shutil.copytree(
        "b", "without_weights", ignore=shutil.ignore_patterns("checkpoints", "tensorboard", "*.npz")
    )
    table = ltd_jax.compare("a", "without_weights", "c", out="merged").table
    assert sorted(table["seeds"]) == [1, 2]


def test_training_from_tfds_matches_generated_data(command):
    import tensorflow_datasets as tfds

    dataset_directory = command("data", tiny.CONFIG_FLAG, "--out=data", "--format=tfds").out.strip()
    command("data", tiny.CONFIG_FLAG, "--out=data")
    source = tfds.builder_from_directory(dataset_directory).as_data_source("test")
    loaded = [
        {key: value.decode() if isinstance(value, bytes) else value for key, value in row.items()}
        for row in source
    ]
    assert loaded == list(map(json.loads, Path("data/test.jsonl").read_text().splitlines()))

    command(tiny.CONFIG_FLAG, "--workdir=tfds", "--config.data.tfds_dir=data")
    command(tiny.CONFIG_FLAG, "--workdir=generated")
    assert tiny.read_results("tfds") == tiny.read_results("generated")
    output = command(tiny.CONFIG_FLAG, "--config.data.tfds_dir=data", "--config.data.seed=1", status=2)
    assert "no TFDS dataset" in output.err


def test_search_exceeding_run_limit_is_rejected(command):
    flags = ["--workdir=w", "--config.task=base,rev", "--config.search.trials=10000"]
    assert "is 20,000, past the limit of 10,000" in command(tiny.CONFIG_FLAG, *flags, status=2).err
    assert not Path("w").exists()
