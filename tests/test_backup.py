"""The backup of a workdir that the notebooks keep on Google Drive."""

import shutil

import pytest
import tiny

import ltd_jax
from ltd_jax.errors import UserError
from ltd_jax.training import checkpointing
from ltd_jax.workdir import backup
from ltd_jax.workdir.backup import WorkdirBackup, back_up_workdir


def write_file(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def test_study_resumes_from_backup_after_workdir_is_deleted(tmp_path, monkeypatch, no_page):
    config, workdir = tiny.get_config(), tmp_path / "workdir"
    config.train.checkpoint_every = 10
    save_checkpoint, saved_steps = checkpointing.save_checkpoint, []

    def save_and_back_up(directory, checkpoint):
        save_checkpoint(directory, checkpoint)
        saved_steps.append(checkpoint.step)
        if saved_steps == [10]:
            WorkdirBackup(workdir, tmp_path / "backup").update_backup(elapsed_seconds=60)

    monkeypatch.setattr(checkpointing, "save_checkpoint", save_and_back_up)
    ltd_jax.run(config, workdir)
    expected = tiny.read_results(workdir)

    # The first pass resumes at step 10. The second finds the run finished, and trains nothing.
    for _ in range(2):
        shutil.rmtree(workdir)
        with back_up_workdir(workdir, tmp_path / "backup"):
            ltd_jax.run(config, workdir)
        assert saved_steps == [10, 20, 20]
        assert tiny.read_results(workdir) == tiny.read_results(tmp_path / "backup") == expected
    assert not list(tmp_path.glob("backup/runs/*/checkpoints/*"))


@pytest.mark.parametrize("checkpoint_name", ["step-{}/arrays", "step-{}.npz"])
def test_checkpoint_copies_respect_rate_limit_and_starve_no_run(tmp_path, monkeypatch, checkpoint_name):
    """Three runs save 800 bytes every 30 s for 30 minutes, in which the backup may copy 12,000 bytes."""
    monkeypatch.setattr(backup, "CHECKPOINT_BYTES_PER_SECOND", 12_000 / 1800)
    run_directories = [tmp_path / "workdir/runs" / name for name in "abc"]
    workdir_backup, written_paths = WorkdirBackup(tmp_path / "workdir", tmp_path / "backup"), set()
    for run_directory in run_directories:
        write_file(run_directory / "config.json")
    for seconds in range(30, 1801, 30):
        for run_directory in run_directories:
            shutil.rmtree(run_directory / "checkpoints", ignore_errors=True)
            write_file(run_directory / "checkpoints" / checkpoint_name.format(seconds), bytes(800))
        workdir_backup.update_backup(elapsed_seconds=seconds)
        written_paths |= set(tmp_path.glob("backup/runs/*/checkpoints/*"))
    assert 11_000 <= 800 * len(written_paths) <= 12_000
    retained_paths = sorted(tmp_path.glob("backup/runs/*/checkpoints/*"))
    assert [path.parts[-3] for path in retained_paths] == list("abc")
    assert all(int(path.stem.removeprefix("step-")) >= 1800 - 360 for path in retained_paths)


def test_results_are_copied_periodically_and_checkpoints_on_interrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "UPDATE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(backup, "CHECKPOINT_BYTES_PER_SECOND", 0)
    checkpoint, outcomes = "runs/a/checkpoints/step-5/arrays", "runs/b/outcomes.csv.gz"
    with pytest.raises(KeyboardInterrupt), back_up_workdir(tmp_path / "workdir", tmp_path / "backup"):
        for name in "runs/a/config.json", "runs/b/config.json", checkpoint, outcomes:
            write_file(tmp_path / "workdir" / name, b"1")
        tiny.wait_until((tmp_path / "backup" / outcomes).exists)
        assert not (tmp_path / "backup" / checkpoint).exists()
        raise KeyboardInterrupt
    assert (tmp_path / "backup" / checkpoint).read_bytes() == b"1"


def test_backup_of_another_experiment_is_rejected_and_unchanged(tmp_path):
    for name in "workdir", "backup":
        write_file(tmp_path / name / "runs/a/config.json", name.encode())
        write_file(tmp_path / name / "runs/a/outcomes.csv.gz", name.encode())
    expected_files = tiny.read_all_files(tmp_path)
    with pytest.raises(UserError, match="different configs"):
        WorkdirBackup(tmp_path / "workdir", tmp_path / "backup").restore_workdir()
    assert tiny.read_all_files(tmp_path) == expected_files
