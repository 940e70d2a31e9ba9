"""The benchmark's timing loop, comparisons and result file, and the equivalence of its two frameworks."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny

from analysis.benchmark import cases, measure, meters, results, scans, tables, worker
from analysis.benchmark.__main__ import main
from analysis.benchmark.cases import BenchmarkCase, DeviceInfo
from analysis.benchmark.processes import MeasurementError, WorkerManager
from analysis.benchmark.results import BenchmarkResult
from analysis.benchmark.timing import TimingSettings, time_job
from ltd_jax.config.schema import TrainSettings

CPU = DeviceInfo("cpu", "CPU, 2 cores", "float32", 2, 1e11, 1e10)
CASE = BenchmarkCase(CPU.name, "cpu", "float32", "lstm", width=16, layers=1, batch_size=16)
SETTINGS = TimingSettings(seconds=0, check_rounds=3)


def make_result(tokens_per_second, losses=(4.0, 3.0), **case_fields):
    return BenchmarkResult(replace(CASE, **case_fields), tokens_per_second, losses=losses, steps_per_round=1)


@pytest.fixture
def unchanged_jax_config(monkeypatch):
    """`configure_jax` would affect every later test in this process."""
    monkeypatch.setattr("ltd_jax.runtime.devices.configure_jax", lambda: None)


def test_training_losses_match_pytorch(tmp_path, monkeypatch, unchanged_jax_config):
    pytest.importorskip("torch")
    from analysis.benchmark import ours, torch_training, workload

    monkeypatch.setattr(workload, "_TRAIN_SETTINGS", TrainSettings(buckets=2, weight_decay=5.0))
    build_uncached_workload, workload_path = workload.build_workload.__wrapped__, tmp_path / "workload.npz"
    monkeypatch.setattr(ours, "build_workload", build_uncached_workload)
    build_uncached_workload(CASE, 1).save(workload_path)

    jax_timing = ours.time_training(CASE, 2, SETTINGS)
    eager_timing, microbatch_timing = (
        torch_training.time_training(
            replace(CASE, side="usual", variant=variant), 1, 1, SETTINGS, workload_path
        )
        for variant in ("eager", "eager/4")
    )
    assert jax_timing.param_count == eager_timing.param_count and len(jax_timing.losses) == 6
    np.testing.assert_allclose(jax_timing.losses, eager_timing.losses, rtol=1e-5)
    adapter_timing = ours.time_training(replace(CASE, variant=cases.TORCH_VARIANT), 1, SETTINGS)
    np.testing.assert_allclose(adapter_timing.losses, eager_timing.losses, rtol=1e-5)
    np.testing.assert_allclose(microbatch_timing.losses, eager_timing.losses, rtol=1e-5)


def test_scan_outputs_match_mambapy(unchanged_jax_config):
    pytest.importorskip("mambapy")
    case = replace(CASE, model=cases.SCAN, seq_len=9)
    jax_timing = scans.time_jax_scan(case, SETTINGS)
    torch_timing = scans.time_torch_scan(replace(case, variant="mambapy"), SETTINGS)
    assert len(jax_timing.losses) == 6
    np.testing.assert_allclose(jax_timing.losses, torch_timing.losses, rtol=1e-4)


@pytest.mark.parametrize("clock_name", ["perf_counter", "process_time"])
def test_time_job_waits_for_device_and_separates_compile_time(monkeypatch, clock_name):
    class AsyncJob:
        """Takes 7 s to build and 0.125 s per step. A step's time elapses only when it is awaited."""

        steps_per_round, param_count, current_time = 2, 0, 0.0

        def build_job(self):
            self.current_time += 7
            return self

        def dispatch_steps(self, start_step, stop_step):
            def fetch_losses():
                self.current_time += 0.125 * (stop_step - start_step)
                return list(range(start_step, stop_step))

            return fetch_losses

    job = AsyncJob()
    monkeypatch.setattr(time, clock_name, lambda: job.current_time)
    timing = time_job(job.build_job, 9, "cpu", TimingSettings(3, 3, clock_name == "process_time"))
    assert (timing.steps_per_second, timing.compile_seconds, timing.losses) == (72, 7, list(range(6)))


def test_gpu_idle_fraction_uses_second_half_of_samples(tmp_path, monkeypatch):
    fake_program = tmp_path / "nvidia-smi"
    fake_program.write_text(
        f"#!/bin/sh\nprintf '0\\n10\\n90\\n100\\n'\ntouch {tmp_path}/written\nexec sleep 30\n"
    )
    fake_program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with meters.monitor_idle_time("gpu", 5) as get_idle_fraction:
        tiny.wait_until((tmp_path / "written").exists)
        assert get_idle_fraction() == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("our_losses", "baseline_losses", "expected"),
    [
        ((4, 3), (4, 3.05), True),
        ((4, 3), (4, 3.2), False),
        ((4, 4), (4, 4), False),
        ((4, 3), (4, np.nan), False),
    ],
)
def test_matching_losses_must_decrease_and_stay_close(our_losses, baseline_losses, expected):
    assert tables.matches_baseline(make_result(1, our_losses), make_result(1, baseline_losses)) == expected


def test_default_variant_is_compared_with_fastest_pytorch_variant():
    measured_results = [
        make_result(600, run_count=9),
        make_result(9000, run_count=9, variant="scan=sequential"),
        make_result(100, side="usual", variant="eager"),
        make_result(300, side="tuned", variant="compile"),
        make_result(200, run_count=9, side="tuned", variant="fused", losses=(4.0, 4.0)),
        make_result(5000, run_count=9, side="tuned", variant="fused", width=32),
        BenchmarkResult(replace(CASE, run_count=9, side="tuned", variant="compile"), error="MemoryError"),
    ]
    text = tables.render_tables(measured_results)
    assert "| lstm | 16 | 9 | 600 | 100 | 300 | compile, sequential | 6.00x | 2.00x | NO: fused |" in text
    assert "| failed | - | - | - | - | - | MemoryError |" in text
    our_case = measured_results[0].case
    assert tables.compute_speedups(measured_results) == {our_case: {"usual": 6, "tuned": 2}}
    assert tables.compute_speedups(measured_results[:3]) == {our_case: {"usual": 6}}


def test_committed_results_round_trip(tmp_path):
    committed_path, copy_path = Path(__file__).parents[1] / "analysis/timings/cpu.csv", tmp_path / "copy.csv"
    for result in results.read_results(committed_path).values():
        results.append_result(copy_path, result)
    copied_lines = copy_path.read_text().splitlines()
    assert len(copied_lines) > 1 and set(copied_lines) <= set(committed_path.read_text().splitlines())


def test_worker_failure_and_timeout_report_cause():
    with pytest.raises(MeasurementError, match="KeyError: 'settings'"):
        WorkerManager(timeout=60).run_request({"case": CASE}, {})
    with pytest.raises(MeasurementError, match="timed out after 0.01 s"):
        WorkerManager(timeout=0.01).run_request({"precision": "auto"}, {})


TIMESTAMP_WORKER_SOURCE = """
import sys, time
from multiprocessing.connection import Connection
def record_timestamps(count):
    return [time.sleep(0.01) or time.monotonic() for _ in range(count)]
connection = Connection(int(sys.argv[1]))
setup_timestamps = record_timestamps(connection.recv())
connection.send("ready")
paused_seconds = connection.recv()
connection.send({"setup": setup_timestamps, "paused_seconds": paused_seconds, "timed": record_timestamps(30)})
"""


def test_other_workers_are_paused_during_timing(tmp_path, monkeypatch):
    (tmp_path / "timestamp_worker.py").write_text(TIMESTAMP_WORKER_SOURCE)
    monkeypatch.setattr(worker, "__name__", "timestamp_worker")
    workers, environment = WorkerManager(timeout=60), {"PYTHONPATH": str(tmp_path)}
    with ThreadPoolExecutor(2) as executor:
        fast, slow = executor.map(lambda count: workers.run_request(count, environment), [30, 150])
    start_time, end_time = fast["timed"][1], fast["timed"][-1]
    assert slow["setup"][0] < start_time and end_time < slow["setup"][-1]
    assert not [timestamp for timestamp in slow["setup"] if start_time < timestamp < end_time]
    assert slow["paused_seconds"] >= end_time - start_time and fast["paused_seconds"] == 0


def test_main_saves_each_result_continues_after_failure_and_resumes(tmp_path, monkeypatch, capsys):
    output_path, measured_variants = tmp_path / "results.csv", []

    def fail_second_case(self, case):
        measured_variants.append(case.variant)
        if len(measured_variants) == 2:
            return BenchmarkResult(case, error='a "bad", case')
        return replace(make_result(len(measured_variants)), case=case)

    monkeypatch.setattr(measure, "probe_device", lambda *_: CPU)
    monkeypatch.setattr(measure.BenchmarkRunner, "measure_case", fail_second_case)
    flags = ["--models=lstm", "--widths=16", "--runs=1", "--scan-lengths=", "--no-compile"]
    flags.append(f"--out={output_path}")
    assert main(flags) == 1
    assert 'a "bad", case' in capsys.readouterr().out
    assert len(results.read_results(output_path)) == 5
    assert main([*flags, "--resume"]) == 0
    assert measured_variants == ["default", "eager", "torch", "fused", "fused/32", "eager"]
    output = capsys.readouterr().out
    assert "| lstm | 16 | 1 | 1 | 6 | 6 | eager | **0.17x** | **0.17x** | yes |" in output
    assert "| lstm | 16 | 3 | 6 | **0.50x** | yes |" in output
    assert main([*flags, "--variants=torch"]) == 0 and measured_variants[6:] == ["torch"]
