"""Studies under two-process jax.distributed and a local Ray cluster, compared with a single process."""

import os
import signal
import socket
import types
from pathlib import Path
from unittest import mock

import jax
import psutil
import pytest
import signal_studies
import tiny

from ltd_jax.errors import UserError
from ltd_jax.models.registry import load_model_spec
from ltd_jax.study import planning
from ltd_jax.study.executors import local
from ltd_jax.study.executors import ray as ray_executor


def start_processes(*flags, workdirs=("w", "w"), prelude=""):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address_flag = f"--distributed=127.0.0.1:{server.getsockname()[1]}"
    return [
        tiny.start_cli(
            *flags,
            f"--workdir={workdir}",
            address_flag,
            "--processes=2",
            f"--process-id={index}",
            prelude=prelude,
        )
        for index, workdir in enumerate(workdirs)
    ]


def test_two_processes_match_single_process(command):
    flags = ["--config.seeds=2", "--config.train.checkpoint_every=7"]
    processes = start_processes(*flags)
    command(tiny.CONFIG_FLAG, *flags, "--workdir=expected")
    primary, secondary = map(tiny.wait_for_exit, processes)
    assert "in 2 processes" in primary.err
    assert "Exact match" in primary.out and "Exact match" not in secondary.out
    tiny.assert_params_close("expected", "w")


SLOW_SAVE_PRELUDE = """
import time
from ltd_jax.runtime import signals
from ltd_jax.training import checkpointing

def save_slowly(directory, checkpoint, save=checkpointing.save_checkpoint):
    time.sleep(2 * (checkpoint.step % 100 > 0))
    save(directory, checkpoint)

checkpointing.save_checkpoint, signals.SIGTERM_TIMEOUT_SECONDS = save_slowly, 0.5
"""


def test_sigterm_to_one_process_stops_both_and_single_process_resumes(command):
    flags = ["--config.train.steps=4000", "--config.train.checkpoint_every=100"]
    processes = start_processes(*flags, prelude=SLOW_SAVE_PRELUDE)
    tiny.wait_for_paths("w", "runs/*/checkpoints/step-100.zip", processes[0])
    processes[1].send_signal(signal.SIGTERM)
    assert "The log of process 0" in tiny.wait_for_exit(processes[1], status=75).err
    step = tiny.get_checkpoint_steps("w/runs/base-lstm-seed0")[-1]
    primary = tiny.wait_for_exit(processes[0], status=75)
    assert f"Stopped. Saved: base-lstm-seed0 at step {step:,}. Run" in primary.err
    resumed = tiny.wait_for_exit(tiny.start_cli(*flags, "--workdir=w"))
    assert step > 100 and f"Resuming base-lstm-seed0 at step {step:,}." in resumed.err
    assert [row["step"] for row in tiny.read_summary("w")["metrics"]] == [1000, 2000, 3000, 4000]


def test_unshared_workdir_is_rejected(command):
    errors = [tiny.wait_for_exit(process, status=2).err for process in start_processes(workdirs=("w0", "w1"))]
    assert "Another host stopped" in errors[0] and "Not every machine sees" in errors[1]


FULL_DISK_PRELUDE = """
from ltd_jax.training import checkpointing

def raise_disk_full(*_):
    raise OSError(28, "No space left on device", "w")

checkpointing.save_checkpoint = raise_disk_full
"""


def test_save_error_on_primary_process_stops_both_processes(command):
    primary, secondary = start_processes("--config.train.checkpoint_every=7", prelude=FULL_DISK_PRELUDE)
    assert "Not saved: base-lstm-seed0 after step 0." in tiny.wait_for_exit(primary, status=1).err
    secondary_error = tiny.wait_for_exit(secondary, status=2).err
    assert "Another host stopped" in secondary_error and "Not saved" not in secondary_error


def test_data_parallel_devices_are_ordered_by_process(monkeypatch):
    interleaved_devices = [types.SimpleNamespace(id=index, process_index=index % 2) for index in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: interleaved_devices)
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    run = types.SimpleNamespace(settings=tiny.get_config(), model_spec=load_model_spec("lstm"))
    assert [device.id for device in local._select_batch_devices(run)] == [0, 2, 1, 3]


def test_ray_driver_uses_cpu_and_tpu_workers_are_not_reused(command, monkeypatch):
    def raise_with_platforms(*_):
        raise UserError(f"Planned with {jax.config.jax_platforms}.")

    jax.devices()  # Initialize the backend before jax_platforms changes.
    original_platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "tpu")
    monkeypatch.setattr(planning, "plan_runs", raise_with_platforms)
    try:
        assert "Planned with cpu." in command(tiny.CONFIG_FLAG, "--ray=local", status=2).err
    finally:
        jax.config.update("jax_platforms", original_platforms)

    ray = mock.MagicMock(**{"cluster_resources.return_value": {"CPU": 8, "TPU": 4}})
    ray_executor.RayExecutor(ray).create_workers([])[0](None, mock.Mock(should_stop=lambda: False))
    ray.remote.assert_called_with(max_retries=10, resources={"TPU": 1}, max_calls=1)


# Ray's API server probes cloud metadata endpoints, so exit before Ray can start it.
FORBID_API_SERVER_PRELUDE = """
import os, sys

def forbid_api_server(event, arguments):
    if event == "subprocess.Popen" and "dashboard/dashboard.py" in str(arguments[1]):
        os._exit(99)

sys.addaudithook(forbid_api_server)
"""
USER_MODEL_SOURCE = """
import flax.linen as nn
import ltd_jax
from model_constants import KERNEL_SIZE

class Convolution(ltd_jax.Backbone):
    def mixer(self):
        return nn.Conv(self.width, (KERNEL_SIZE,), padding="CAUSAL")
"""


def test_ray_study_with_user_model_survives_worker_kill_and_sigterm(command):
    pytest.importorskip("ray")
    Path("code").mkdir()
    Path("code/user_model.py").write_text(USER_MODEL_SOURCE)
    Path("code/model_constants.py").write_text("KERNEL_SIZE = 4\n")
    flags = [
        "--config.model.name=code/user_model.py:Convolution",
        "--config.seeds=2",
        "--config.train.steps=3000",
        "--config.train.checkpoint_every=200",
    ]
    # At Ray's default niceness, concurrent tests would starve its workers.
    ray_environment = {"RAY_DEDUP_LOGS": "0", "RAY_worker_niceness": "0"}
    options = {"env": os.environ | ray_environment, "prelude": FORBID_API_SERVER_PRELUDE}
    process = tiny.start_cli(*flags, "--workdir=ray", "--ray=local", **options)
    tiny.wait_for_paths("ray", "runs/*/checkpoints/step-400.zip", process)
    command_lines = {
        child: " ".join(child.cmdline()) for child in psutil.Process(process.pid).children(recursive=True)
    }
    for child, command_line in command_lines.items():
        listening_ips = [
            connection.laddr.ip for connection in child.net_connections() if connection.status == "LISTEN"
        ]
        assert all(ip.endswith("127.0.0.1") for ip in listening_ips), command_line
        if command_line.startswith("ray::_run_remote_group"):
            child.kill()
    tiny.wait_for_paths("ray", "runs/*/checkpoints/step-1[2-8]00.zip", process)
    process.terminate()
    error = tiny.wait_for_exit(process, status=75).err
    assert "Resuming base-Convolution" in error and "Saved: base-Convolution" in error
    signal_studies.check_stop_message(error.splitlines()[-1], Path("ray"))
    assert not psutil.wait_procs(list(command_lines), timeout=30)[1]
    tiny.wait_for_exit(tiny.start_cli(*flags, "--workdir=ray"))
    tiny.wait_for_exit(tiny.start_cli(*flags, "--workdir=expected"))
    assert tiny.read_results("ray") == tiny.read_results("expected")
