"""Workdirs written by other releases, and workdirs with untrusted contents."""

import json
import shutil
from pathlib import Path

import jax
import pandas as pd
import pytest
import tiny

import ltd_jax
from ltd_jax.config import loading
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.tasks import splits
from ltd_jax.workdir.validation import get_best_metrics

FIXTURE_DIRECTORY = tiny.FORMAT_1_WORKDIR


def compute_validation_loss(trained_model):
    examples = splits.generate_splits(trained_model.task, trained_model.settings.data).validation
    evaluator = Evaluator(trained_model.flat_model, jax.devices()[0])
    _, loss = evaluator.compute_validation_metrics(examples, trained_model.flat_params)
    return loss


def test_format_1_workdir_opens_resumes_and_reports(command):
    """The workdir has a finished run of each model on `base`, and a run on `rev` stopped at step 100."""
    shutil.copytree(FIXTURE_DIRECTORY / "workdir", "w")
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
    command("report", "w")
    results = pd.read_csv("w/results.csv", dtype=str).drop(columns="tokens")
    pd.testing.assert_frame_equal(results, pd.read_csv(FIXTURE_DIRECTORY / "workdir/results.csv", dtype=str))
    for model in ("lstm", "lstm_attention", "transformer", "transformer_nope", "mamba"):
        trained_model = ltd_jax.load(f"w/runs/base-{model}-seed0")
        metrics = tiny.read_summary("w", f"base-{model}-seed0")["metrics"]
        loss = compute_validation_loss(trained_model)
        assert loss == pytest.approx(get_best_metrics(metrics)["validation_loss"], rel=1e-4)

    assert json.loads(Path("w/workdir.json").read_text()) == {"format": 1}
    resumed = command(f"--config={FIXTURE_DIRECTORY}/config.py:lstm", "--config.task=base,rev", "--workdir=w")
    assert "Resuming rev-lstm-seed0 at step 100" in resumed.err
    losses = [row["validation_loss"] for row in tiny.read_summary("w", "rev-lstm-seed0")["metrics"]]
    assert losses == pytest.approx(expected["resumed_validation_losses"], rel=0.01)
    # Releases that read only format 1 ignore zip checkpoints, so they must now reject the workdir.
    assert json.loads(Path("w/workdir.json").read_text()) == {"format": 2}
    assert list(Path("w/runs/rev-lstm-seed0/checkpoints").glob("step-*.zip"))


def test_format_2_workdir_opens_resumes_and_reports(command):
    """The workdir has a finished run of each optimizer, whose only checkpoint is at step 100 of 200."""
    fixture_directory = FIXTURE_DIRECTORY.with_name("format2")
    shutil.copytree(fixture_directory / "workdir", "w")
    expected = json.loads((fixture_directory / "expected.json").read_text())["validation_losses"]
    command("report", "w")
    assert Path("w/results.csv").read_text() == (fixture_directory / "workdir/results.csv").read_text()
    for name, losses in expected.items():
        trained_model = ltd_jax.load(f"w/runs/{name}")
        loss = compute_validation_loss(trained_model)
        assert any(loss == pytest.approx(stored, rel=1e-4) for stored in losses)
        for file_name in ("outcomes.csv.gz", "summary.json", "weights.npz"):
            Path("w/runs", name, file_name).unlink()

    assert command(f"--config={fixture_directory}/config.py", "--workdir=w").err.count("at step 100") == 3
    for name, losses in expected.items():
        actual = [row["validation_loss"] for row in tiny.read_summary("w", name)["metrics"]]
        assert actual == pytest.approx(losses, rel=0.01)


def test_workdir_from_earlier_release_keeps_stored_settings_unless_overridden(command, monkeypatch):
    config_directory = Path("configs")
    (config_directory / "tuned").mkdir(parents=True)
    monkeypatch.setattr(loading, "get_builtin_config_directory", config_directory.resolve)
    shutil.copy(tiny.__file__, config_directory)
    command("--config=tiny", "--workdir=old")
    command("--config=tiny", "--workdir=expected", "--config.seeds=2")
    source = (config_directory / "tiny.py").read_text()
    (config_directory / "tiny.py").write_text(source.replace("steps=20,", 'steps=24, optimizer="soap",'))
    assert "train.steps is 20" in command("--config=tiny", "--workdir=old", status=2).err

    path = Path("old/runs/base-lstm-seed0/config.json")
    stored = json.loads(path.read_text())
    del stored["version"], stored["settings"]["train.optimizer"]
    path.write_text(json.dumps(stored))
    for _ in range(2):
        assert command("--config=tiny", "--workdir=old", "--config.seeds=2").err.count("0.1.0 stored") == 1
    tiny.assert_params_close("expected", "old")
    output = command("--config=tiny", "--workdir=old", "--config.train.steps=24", status=2)
    assert "train.steps is 20" in output.err


def test_newer_format_and_external_symlink_are_rejected(command):
    shutil.copytree(FIXTURE_DIRECTORY / "workdir", "w")
    Path("external").mkdir()
    Path("w/report").symlink_to(Path("external").resolve())
    assert "is a link" in command("report", "w", status=2).err
    Path("w/workdir.json").write_text('{"format": 3}')
    for arguments in (["report", "w"], ["complete", "w", "1a12"], [tiny.CONFIG_FLAG, "--workdir=w"]):
        assert "Upgrade ltd-jax" in command(*arguments, status=2).err


def test_code_named_in_stored_config_is_never_imported(command):
    shutil.copytree(FIXTURE_DIRECTORY / "workdir/runs/base-lstm-seed0", "run")
    Path("untrusted.py").write_text("open('imported', 'w')")
    config = json.loads(Path("run/config.json").read_text())
    for key in ("model", "task"):
        Path("run/config.json").write_text(json.dumps(config | {key: "untrusted.py:x"}))
        assert "is your own" in command("evaluate", "run", status=2).err
    assert not Path("imported").exists()
