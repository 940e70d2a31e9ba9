"""`analysis.validate_gpu` on a CPU, with its steps executed in the test process."""

import json
import tempfile
import zipfile
from pathlib import Path

import pytest
import tiny

import ltd_jax
from analysis.benchmark import cases, measure, results
from analysis.benchmark.processes import MeasurementError, WorkerManager
from analysis.validate_gpu.__main__ import main

FLAGS = [tiny.CONFIG_FLAG, "--config.task=base,rev", "--device=cpu", "--out=output", "--no-compile"]


@pytest.fixture
def step_calls(command, monkeypatch, tmp_path):
    """The name and LTD_JAX_KERNELS value of each executed step. The first kernel check crashes."""
    recorded_calls = []

    def run_request(self, request, environment, timeout=None):
        recorded_calls.append((request["function"].func.__name__, environment.get("LTD_JAX_KERNELS")))
        if len(recorded_calls) == 1:
            raise MeasurementError("exit status -11")
        return request["function"]()

    def measure_case(self, case):
        recorded_calls.append(("benchmark", None))
        return results.BenchmarkResult(case, error="no PyTorch")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(WorkerManager, "run_request", run_request)
    monkeypatch.setattr(measure.BenchmarkRunner, "measure_case", measure_case)
    monkeypatch.setattr(
        measure, "probe_device", lambda *_: cases.DeviceInfo("cpu", "CPU", "float32", 1, 1, 1)
    )
    return recorded_calls


def test_steps_run_in_order_continue_after_failure_and_resume(step_calls, capsys):
    assert main([*FLAGS, "--seeds=1", "--minutes=0"]) == 75 and not step_calls
    assert main([*FLAGS, "--seeds=1"]) == 1
    assert step_calls == [
        *[("check_kernels", None)] * 2,
        *[("benchmark", None)] * 3,
        ("profile_step", "none"),
        ("train_column", "none"),
    ]
    steps = json.loads(Path("output/steps.json").read_text())["steps"]
    assert steps["kernels/lstm/bucket0"]["error"] == "exit status -11"
    assert any("while" in kernel["name"] for kernel in steps["profile/lstm"]["kernels"])

    main([*FLAGS, "--seeds=2"])
    assert step_calls[7:] == [("train_column", "none")]
    with zipfile.ZipFile("output/workdir.zip") as archive:
        archive.extractall("workdir")
    assert ltd_jax.compare("workdir").table["seeds"].tolist() == [2, 2]

    assert main([*FLAGS, "--config.train.steps=21"]) == 2
    assert "Give another --out" in capsys.readouterr().err
