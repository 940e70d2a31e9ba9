"""Corrupt files, write errors, workdir locks, divergence and out-of-memory errors."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import devices, files
from ltd_jax.training import checkpointing, compilation
from ltd_jax.training.train_state import OptimizerState, TrainState
from ltd_jax.workdir import lock

CHECKPOINT_FLAG = "--config.train.checkpoint_every=5"
TWO_SEED_FLAGS = ["--config.seeds=2", CHECKPOINT_FLAG]
CHECKPOINT_DIRECTORY = "runs/base-lstm-seed0/checkpoints"


@pytest.mark.parametrize("checkpoint_format", [1, 2])
def test_checkpoint_with_flipped_bit_is_never_restored(tmp_path, checkpoint_format):
    directory, rng = files.resolve_path(tmp_path), np.random.default_rng(0)
    checkpoints = [
        checkpointing.Checkpoint(
            TrainState(rng.random(500, np.float32), OptimizerState(*rng.random((2, 500), np.float32))),
            rng.random(500, np.float32),
            step,
        )
        for step in range(2)
    ]
    for checkpoint in checkpoints:
        checkpointing.save_checkpoint(directory, checkpoint)
    if checkpoint_format == 1:
        zipfile.ZipFile(tmp_path / "step-1.zip").extractall(tmp_path / "step-1")
        (tmp_path / "step-1.zip").unlink()
    contents = {
        path: content for path, content in tiny.read_all_files(tmp_path).items() if path.stem != "step-0"
    }
    restored_steps = []
    for path, content in contents.items():
        for index in [*rng.integers(len(content), size=2), len(content) - 1]:
            flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
            for other_path, other_content in (contents | {path: flipped}).items():
                files.write_bytes(epath.Path(other_path), other_content)
            restored = checkpointing.restore_checkpoint(directory)
            np.testing.assert_equal(tuple(restored.state), tuple(checkpoints[restored.step].state))
            np.testing.assert_array_equal(restored.best_params, checkpoints[restored.step].best_params)
            restored_steps.append(restored.step)
    assert 0 in restored_steps and (checkpoint_format == 1 or 1 not in restored_steps)


@pytest.mark.parametrize("failing_function", ["builtins.open", "os.listdir"])
def test_read_error_is_not_treated_as_corruption(tmp_path, monkeypatch, failing_function):
    shutil.copytree(
        tiny.FORMAT_1_WORKDIR / "workdir/runs/rev-lstm-seed0/checkpoints", tmp_path / "checkpoints"
    )
    expected = tiny.read_all_files(tmp_path)

    def raise_io_error(*arguments, **options):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(failing_function, raise_io_error)
        checkpointing.restore_checkpoint(files.resolve_path(tmp_path / "checkpoints"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "stat", raise_io_error)
        files.resolve_path(tmp_path).exists()
    assert tiny.read_all_files(tmp_path) == expected


def test_pruning_keeps_later_and_corrupt_checkpoints(tmp_path):
    kept_names = {"step-2.zip", "step-3.zip", "step-900.zip", "damaged-step-1-00000000.zip", "step-1.notes"}
    for name in [*kept_names, "step-1.zip", "step-0/d/array", "step-2.orbax-checkpoint-tmp/array"]:
        files.write_bytes(epath.Path(tmp_path, name), b"")
    checkpointing.prune_checkpoints(files.resolve_path(tmp_path), saved_step=3)
    assert set(os.listdir(tmp_path)) == kept_names


def test_corrupt_checkpoint_falls_back_to_previous_step_within_group(command):
    flags = [
        tiny.CONFIG_FLAG,
        "--workdir=w",
        "--config.seeds=4",
        CHECKPOINT_FLAG,
        "--config.train.group_size=2",
    ]
    command(*flags)
    shutil.copytree("w", "expected")
    for path in Path("w").rglob("outcomes.csv.gz"):
        path.unlink()
    newest_checkpoint = Path(f"w/{CHECKPOINT_DIRECTORY}/step-20.zip")
    newest_checkpoint.write_bytes(truncated := newest_checkpoint.read_bytes()[:-1])
    user_files = [
        Path("w", name) for name in ("notes.txt", f"{CHECKPOINT_DIRECTORY}/step-5.notes", "runs/notes")
    ]
    for path in user_files:
        path.write_text("user data")
    assert "is damaged. Falling back to step 15" in command(*flags).err
    tiny.assert_params_close("expected", "w")
    assert all(path.exists() for path in user_files)
    assert [path.read_bytes() for path in newest_checkpoint.parent.glob("damaged-step-20-*")] == [truncated]


FILE_SIZE_LIMIT_PRELUDE = """
import resource
from ltd_jax.training import checkpointing

def save_under_limit(*arguments, save=checkpointing.save_checkpoint):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    save(*arguments)

checkpointing.save_checkpoint = save_under_limit
"""


def test_write_error_prints_one_message_and_keeps_last_checkpoint(command):
    command(tiny.CONFIG_FLAG, "--workdir=w", *TWO_SEED_FLAGS)
    expected = tiny.read_results("w")
    Path("w/runs/base-lstm-seed0/outcomes.csv.gz").unlink()
    tiny.remove_newest_checkpoint("w/runs/base-lstm-seed0")

    output = tiny.wait_for_exit(
        tiny.start_cli("--workdir=w", *TWO_SEED_FLAGS, prelude=FILE_SIZE_LIMIT_PRELUDE), status=1
    )
    message = output.err.splitlines()[-1]
    assert "File too large" in message and "Saved work is intact" in message
    assert message.endswith("Saved: base-lstm-seed0 at step 15. Not saved: base-lstm-seed0 after step 15.")
    assert "at step 15" in command(tiny.CONFIG_FLAG, "--workdir=w", *TWO_SEED_FLAGS).err
    assert tiny.read_results("w") == expected


def test_deleted_results_are_rebuilt_from_checkpoint_without_training(command, monkeypatch):
    command(tiny.CONFIG_FLAG, "--workdir=w")
    expected, run_directory = tiny.read_results("w"), Path("w/runs/base-lstm-seed0")
    monkeypatch.setattr(
        compilation.CompiledTrainStep, "dispatch_chunk", lambda *_: pytest.fail("Unexpected training step.")
    )
    for name in ("weights.npz", "summary.json"):
        (run_directory / name).unlink()
        command(tiny.CONFIG_FLAG, "--workdir=w")
        assert tiny.read_results("w") == expected

    shutil.rmtree(run_directory / "checkpoints")
    (run_directory / "weights.npz").unlink()
    assert "(1 finished)" in command(tiny.CONFIG_FLAG, "--workdir=w").err
    assert Path("w/results.csv").read_bytes() == expected["results.csv"]
    (run_directory / "summary.json").unlink()
    assert "no checkpoint to rebuild it from" in command(tiny.CONFIG_FLAG, "--workdir=w", status=2).err


def test_workdir_creation_error_is_reported(command):
    Path("file").touch()
    assert "Not a directory" in command(tiny.CONFIG_FLAG, "--workdir=file/w", status=1).err


def test_locked_workdir_is_rejected(command):
    with lock.acquire_lock(epath.Path("w").resolve()):
        assert "Another command is using" in command(tiny.CONFIG_FLAG, "--workdir=w", status=2).err
    assert not list(Path("w").iterdir())


def test_remote_lock_expires_after_heartbeat_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 3)
    machine_ids = iter(range(10**6))
    monkeypatch.setattr(lock, "_get_machine_id", lambda: str(next(machine_ids)))
    workdir = epath.Path(tmp_path)
    with (
        lock.acquire_lock(workdir),
        pytest.raises(UserError, match="Another command"),
        lock.acquire_lock(workdir),
    ):
        pass
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 0.2)
    lock.WorkdirLock(workdir).write_heartbeat()
    with lock.acquire_lock(workdir) as workdir_lock:
        assert list(workdir.iterdir()) == [workdir_lock.path]
        deadline = time.monotonic() + 20
        while not workdir_lock.is_lost and time.monotonic() < deadline:
            workdir_lock.path.unlink(missing_ok=True)
            time.sleep(0.01)
        assert workdir_lock.is_lost


def test_diverged_run_is_marked_and_does_not_affect_its_group(command):
    flags = [tiny.CONFIG_FLAG, "--config.seeds=2", "--config.train.group_size=2"]
    output = command(*flags, "--workdir=w", "--config.train.learning_rate=0.02,1e30")
    command(*flags, "--workdir=expected", "--config.train.learning_rate=[0.02]")
    tiny.assert_params_close("expected", "w")
    assert "diverged" in output.err and "†" in output.out
    assert pd.read_csv("w/results.csv")["status"].value_counts().to_dict() == {"finished": 10, "diverged": 10}
    assert all(np.isfinite(params).all() for params in tiny.load_flat_params("w").values())


def test_out_of_memory_splits_group_and_resumes_from_checkpoints(command, monkeypatch):
    flags = [tiny.CONFIG_FLAG, "--config.seeds=4", "--config.train.group_size=2", CHECKPOINT_FLAG]
    command(*flags, "--workdir=expected")
    dispatch_chunk = compilation.CompiledTrainStep.dispatch_chunk

    def dispatch_or_run_out_of_memory(self, state, hyperparameters, chunk):
        if chunk.tokens.shape[1] > 1 and chunk.start_step > 10:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return dispatch_chunk(self, state, hyperparameters, chunk)

    monkeypatch.setattr(compilation.CompiledTrainStep, "dispatch_chunk", dispatch_or_run_out_of_memory)
    output = command(*flags, "--workdir=w")
    assert "Halving the group" in output.err and "Resuming base-lstm-seed1 at step" in output.err
    tiny.assert_params_close("expected", "w")


def test_run_exceeding_memory_limit_is_rejected_before_training(command, monkeypatch):
    monkeypatch.setattr(devices, "get_memory_limit", lambda device: 1000)
    monkeypatch.setattr(
        compilation.CompiledTrainStep, "dispatch_chunk", lambda *_: pytest.fail("Unexpected training step.")
    )
    assert "Lower train.batch_size" in command(tiny.CONFIG_FLAG, status=2).err


@pytest.mark.parametrize("name", ["config.json", "summary.json", "outcomes.csv.gz"])
def test_corrupt_run_file_error_names_the_run(command, name):
    command(tiny.CONFIG_FLAG, "--workdir=w")
    path = Path("w/runs/base-lstm-seed0", name)
    for corrupt_content in (path.read_bytes()[:-20], json.dumps([]).encode()):
        path.write_bytes(corrupt_content)
        assert "base-lstm-seed0" in command("report", "w", status=2).err


CONCURRENT_SOLVE_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
from ltd_jax.runtime import devices

devices.configure_jax()
def solve_triangular(_, x):
    return jax.scipy.linalg.solve_triangular(jax.numpy.tanh(x) / 99, x, unit_diagonal=True)
x = np.ones((256, 32, 32), np.float32)
lowered = jax.jit(lambda x: jax.lax.fori_loop(0, 20, solve_triangular, x)).lower(x)
compiled = devices.compile_for_device(jax.devices()[0], lowered)
with ThreadPoolExecutor(devices.get_core_count()) as executor:
    assert len(set(executor.map(lambda _: np.asarray(compiled(x)).tobytes(), range(40)))) == 1
"""


def test_concurrent_lapack_calls_do_not_deadlock():
    subprocess.run([sys.executable, "-c", CONCURRENT_SOLVE_SCRIPT], check=True, timeout=60)


def test_temporary_directory_cleanup_error_does_not_replace_write_error(monkeypatch):
    def fail_to_remove(path, **_):
        raise OSError(errno.ENOTEMPTY, "Directory not empty", path)

    with pytest.raises(OSError, match="File too large"), monkeypatch.context() as patch:  # noqa: SIM117
        with files.create_temporary_directory() as directory:
            patch.setattr(os, "rmdir", fail_to_remove)
            raise OSError(errno.EFBIG, "File too large")
    directory.rmdir()
