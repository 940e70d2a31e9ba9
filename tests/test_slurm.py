"""launch/slurm.sh, run against fakes that handle signals like Slurm's commands."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny

SCRIPT_PATH = Path(__file__).parents[1] / "launch/slurm.sh"
SHELL_SPECIAL_ARGUMENTS = ["--config=odd:mamba", "--workdir=a b/$HOME;'\"*"]
FAKE_PROGRAM_SOURCE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

program, arguments = Path(sys.argv[0]).name, sys.argv[1:]
if arguments == ["--help"]:
    sys.exit(print(os.environ["SRUN_HELP"]))
if program == "python":
    received_signals = []
    signal.signal(signal.SIGTERM, lambda *_: received_signals.append(True))
    Path("study.pid").write_text(str(os.getpid()))
with open("calls.jsonl", "a") as file:
    print(json.dumps([program, *arguments]), file=file)

if program == "python":
    print("devices", os.environ.get("JAX_LOCAL_DEVICE_IDS"), flush=True)
    while not received_signals and "STUDY_STATUS" not in os.environ:
        time.sleep(0.01)
    if received_signals:
        time.sleep(0.2)
        print("saved")
    sys.exit(int(os.environ.get("STUDY_STATUS", 75)))
elif program == "srun":
    # The task is slurmstepd's child, and srun kills it on SIGTERM.
    is_ignored = "--ignore-signals=TERM" in arguments
    signal.signal(signal.SIGTERM, lambda *_: is_ignored or task.kill())
    task = subprocess.Popen(arguments[arguments.index("python") :], start_new_session=True)
    sys.exit(task.wait() % 256)
elif program == "scancel":
    os.kill(int(Path("study.pid").read_text()), signal.SIGTERM)
"""


@pytest.fixture(autouse=True)
def fake_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    Path("calls.jsonl").touch()
    for name in ("python", "srun", "scancel", "scontrol"):
        Path(name).write_text(f"#!{sys.executable} -S\n{FAKE_PROGRAM_SOURCE}")
        Path(name).chmod(0o755)


def start_script(*arguments, **variables):
    environment = os.environ | {"SRUN_HELP": ""} | {key: str(value) for key, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        ["bash", SCRIPT_PATH, *arguments], env=environment, start_new_session=True, **pipes
    )


def start_running_job(node_count, **variables):
    job = start_script(SLURM_JOB_ID=7, SLURM_JOB_NUM_NODES=node_count, **variables)
    tiny.wait_until(lambda: get_calls("python"))
    return job


def get_calls(program):
    calls = map(json.loads, Path("calls.jsonl").read_text().splitlines())
    return [arguments for name, *arguments in calls if name == program]


@pytest.mark.parametrize(
    "node_count, extra_arguments, device_ids", [(1, [], None), (2, ["--distributed"], "0,1,2,3")]
)
def test_arguments_are_passed_verbatim_and_all_gpus_are_used(node_count, extra_arguments, device_ids):
    variables = {"SLURM_JOB_NUM_NODES": node_count, "SLURM_GPUS_ON_NODE": 4, "STUDY_STATUS": 75}
    job = start_script(*SHELL_SPECIAL_ARGUMENTS, SLURM_JOB_ID=7, **variables)
    assert tiny.wait_for_exit(job, status=75).out == f"devices {device_ids}\n"
    assert get_calls("python") == [["-m", "ltd_jax.main", *SHELL_SPECIAL_ARGUMENTS, *extra_arguments]]
    assert not get_calls("scontrol")


@pytest.mark.parametrize("node_count", [1, 2])
def test_job_saves_and_requeues_at_time_limit(node_count):
    job = start_running_job(node_count)
    job.send_signal(signal.SIGUSR1)
    assert "saved" in tiny.wait_for_exit(job, status=75).out
    assert get_calls("scontrol") == [["requeue", "7"]]


# Slurm's process tracking decides what receives SIGTERM: the script, its process group, or its descendants.
@pytest.mark.parametrize(
    "node_count, recipients, srun_help",
    [
        (1, "script", ""),
        (1, "descendants", ""),
        (2, "script", ""),
        (2, "group", ""),
        (2, "descendants", "      --ignore-signals=signals... prevent forwarding of specified signals"),
    ],
)
def test_canceled_job_saves_and_is_not_requeued(node_count, recipients, srun_help):
    job = start_running_job(node_count, SRUN_HELP=srun_help)
    for child in psutil.Process(job.pid).children(recursive=True) if recipients == "descendants" else []:
        child.terminate()
    (os.killpg if recipients == "group" else os.kill)(job.pid, signal.SIGTERM)
    assert "saved" in tiny.wait_for_exit(job, status=75).out
    assert not get_calls("scontrol")


def test_dry_run_prints_command_and_direct_execution_is_rejected():
    output = tiny.wait_for_exit(start_script("--dry-run", "--workdir=a $b")).out
    assert shlex.split(output)[-1].replace("\\", "") == "--workdir=a $b"
    assert "Submit it: sbatch" in tiny.wait_for_exit(start_script(), status=1).err
    assert not Path("calls.jsonl").read_text()
