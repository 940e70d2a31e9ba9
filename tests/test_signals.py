"""SIGTERM and Ctrl-C: no signal is lost, the study saves, and its last message reports what was saved."""

import errno
import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import signal_studies
import tiny

import ltd_jax
from ltd_jax.data import grid_cells
from ltd_jax.runtime import signals
from ltd_jax.runtime.saved_work import SavedWork
from ltd_jax.study import runner
from ltd_jax.training import checkpointing

RUN_DIRECTORY = "w/runs/base-lstm-seed0"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_study_is_bit_identical_after_sigkill_and_randomly_timed_signals(tmp_path):
    tiny.wait_for_exit(signal_studies.start_study(tmp_path / "uninterrupted", page=False))
    workdir, rng = tmp_path / "interrupted", random.Random()
    process = signal_studies.start_study(workdir, page=False)
    tiny.wait_for_paths(workdir, "runs/*/tensorboard/*", process)
    process.kill()
    tiny.wait_for_exit(process, -signal.SIGKILL)
    signal_numbers = rng.sample(signals.STOP_SIGNALS, k=2)
    for signal_number in signal_numbers:
        assert signal_studies.interrupt_study(workdir, "training", signal_number, rng) < 20
    signal_studies.interrupt_study(workdir, "starting", signal_numbers[0], rng)
    tiny.wait_for_exit(signal_studies.start_study(workdir, page=False))
    assert tiny.read_results(workdir) == tiny.read_results(tmp_path / "uninterrupted")
    assert len(os.listdir(workdir / "runs/base-lstm-seed0/checkpoints")) <= 2


def test_signal_in_garbage_collection_callback_is_not_lost():
    def send_signal(*_):
        signal.raise_signal(signal.SIGTERM)

    with signals.handle_signals():
        gc.callbacks.append(send_signal)
        gc.collect(0)
        gc.callbacks.remove(send_signal)
        assert signals.get_stop_signal() == signal.SIGTERM
    assert not signals.is_stop_requested() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def send_signal_after_save(monkeypatch, signal_number, later_error=None):
    """Signal this process once step 10 is saved. Later saves raise `later_error`, if given."""
    save_checkpoint = checkpointing.save_checkpoint

    def save_and_signal(directory, checkpoint):
        if later_error and checkpoint.step > 10:
            raise later_error
        save_checkpoint(directory, checkpoint)
        if checkpoint.step == 10:
            os.kill(os.getpid(), signal_number)
            time.sleep(0.2)  # The main thread handles the signal meanwhile.

    monkeypatch.setattr(checkpointing, "save_checkpoint", save_and_signal)


def test_full_disk_after_sigint_is_reported_with_last_saved_step(command, monkeypatch):
    send_signal_after_save(monkeypatch, signal.SIGINT, OSError(errno.ENOSPC, "No space left on device", "w"))
    flags = ["--config.train.steps=2000", "--config.train.checkpoint_every=10"]
    message = command(tiny.CONFIG_FLAG, "--workdir=w", *flags, status=1).err.splitlines()[-1]
    assert message.startswith("error: w: No space left on device.")
    assert message.endswith("Saved: base-lstm-seed0 at step 10. Not saved: base-lstm-seed0 after step 10.")
    assert tiny.get_checkpoint_steps(RUN_DIRECTORY) == [10]


def test_python_api_saves_on_keyboard_interrupt_and_resumes_on_any_thread(command, monkeypatch, capsys):
    send_signal_after_save(monkeypatch, signal.SIGINT)
    config = tiny.get_config()
    config.train.update(steps=100, checkpoint_every=10)
    with pytest.raises(KeyboardInterrupt):
        ltd_jax.run(config, "w")
    step = tiny.get_checkpoint_steps(RUN_DIRECTORY)[-1]
    assert 10 < step < 100
    assert f"Stopped. Saved: base-lstm-seed0 at step {step}. Run" in capsys.readouterr().err
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(ltd_jax.run, config, "w").result().runs) == 1


def test_evaluate_saves_finished_cells_on_sigint(command, monkeypatch):
    shutil.copytree(tiny.FORMAT_1_WORKDIR / "workdir/runs/base-lstm-seed0", "run")
    sample_examples = grid_cells.sample_examples

    def signal_at_third_cell(task, rng, letters, length, paddings, gaps, *args, **kwargs):
        if len(gaps) == 5 and gaps[0] == 40_000:
            signal.raise_signal(signal.SIGINT)
        return sample_examples(task, rng, letters, length, paddings, gaps, *args, **kwargs)

    monkeypatch.setattr(grid_cells, "sample_examples", signal_at_third_cell)
    error = command("evaluate", "run", "--gaps=0,1,40000", "--count=5", status=130).err
    assert error.splitlines()[-1].startswith("Stopped. Saved: 2 of the grid's cells, in ")
    assert pd.read_csv("run/grid.csv.gz")[["gap", "total"]].values.tolist() == [[0, 5], [1, 5]]


def test_time_limit_evaluates_ended_runs_and_marks_results_incomplete(command, monkeypatch):
    save_checkpoint, clock = checkpointing.save_checkpoint, types.SimpleNamespace(monotonic=lambda: 0.0)

    def save_and_exceed_time_limit(directory, checkpoint):
        save_checkpoint(directory, checkpoint)
        if checkpoint.has_diverged:
            clock.monotonic = lambda: 61.0

    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(checkpointing, "save_checkpoint", save_and_exceed_time_limit)
    config = tiny.get_config()
    # Each of the two devices takes one seed, whose second run diverges and so ends early.
    config.seeds = 2
    config.train.update(steps=2000, validations=100, group_size=2, minutes=1)
    config.train.learning_rate = [0.02, 1e30]
    results = ltd_jax.run(config, "w")
    assert set(results.runs["status"]) == {"diverged"} and not results.is_complete
    assert "Incomplete" in repr(results) and "Incomplete" in results._repr_html_()
    assert "Incomplete" in command("report", "w").out


UNRESPONSIVE_COMMAND = """
import contextlib, hashlib, sys
from ltd_jax.cli import commands
from ltd_jax.runtime import signals

def run_unresponsive_command(flags, saved_work):
    saved_work.record_checkpoint("a", 40, has_unsaved_steps=is_saving)
    with signals.delay_exit() if is_saving else contextlib.nullcontext():
        with signals.clean_up_on_exit(lambda: print("cleaned up")):
            print(flush=True)
            # Like a compilation, this never returns to the interpreter, so no Python handler runs.
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

is_saving = sys.argv[1] == "saving"
signals.SIGTERM_TIMEOUT_SECONDS = 1.5
commands.COMMANDS["run"] = run_unresponsive_command
commands.main(["--config=unused"])
"""


@pytest.mark.parametrize(
    ("phase", "signal_numbers", "exit_status", "min_seconds"),
    [
        ("compiling", [signal.SIGINT], 130, 0),
        ("saving", [signal.SIGTERM, signal.SIGTERM], 75, 1.5),
        ("saving", [signal.SIGINT] * 3, 130, 0),
    ],
)
def test_watchdog_ends_unresponsive_command_and_reports_saved_work(
    phase, signal_numbers, exit_status, min_seconds
):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", UNRESPONSIVE_COMMAND, phase], **pipes)
    process.stdout.readline()
    start_time = time.monotonic()
    for signal_number in signal_numbers:
        process.send_signal(signal_number)
        time.sleep(0.45)
    output = tiny.wait_for_exit(process, exit_status)
    assert min_seconds <= time.monotonic() - start_time < 10
    unsaved_notice = " Not saved: a after step 40." if phase == "saving" else ""
    assert output.err.startswith(f"Stopped. Saved: a at step 40.{unsaved_notice} Run the same command to ")
    assert output.err.count("\n") == 1
    assert output.out == "cleaned up\n"


def test_stop_message_groups_runs_by_step():
    saved_work = SavedWork()
    assert "Nothing new was saved" in saved_work.format_stop_message()
    for name in "abcdef":
        saved_work.record_checkpoint(name, 1500, has_unsaved_steps=False)
    saved_work.record_checkpoint("g", 0, has_unsaved_steps=True)
    saved_work.record_finished("a")
    expected = "Finished: a. Saved: b, c, d and 2 more at step 1,500. Not saved: g after step 0."
    assert saved_work.describe() == expected
