"""Device idle time and peak memory, measured independently of JAX and PyTorch."""

import contextlib
import os
import resource
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

# An nvidia-smi sample averages up to a second, so the first samples include time before the measurement.
_MIN_GPU_MONITORING_SECONDS = 2


@contextlib.contextmanager
def monitor_idle_time(platform: str, seconds: float) -> Iterator[Callable[[], float | None]]:
    """Monitor the device of `platform` during a measurement that lasts about `seconds`.

    Yields:
        A function to call once. It returns the device's idle fraction since entry, or None if unknown.
    """
    if platform == "cpu":
        psutil.cpu_percent(percpu=True)  # Starts psutil's sampling interval.
        yield _get_cpu_idle_fraction
    elif seconds >= _MIN_GPU_MONITORING_SECONDS and shutil.which("nvidia-smi"):
        gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
        command = ["nvidia-smi", f"--id={gpu_id}", *query]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
            try:
                yield lambda: _get_gpu_idle_fraction(sampler)
            finally:
                sampler.terminate()
    else:
        yield lambda: None


def _get_cpu_idle_fraction() -> float:
    busy_percents = psutil.cpu_percent(percpu=True)
    core_count = len(busy_percents)
    allowed_cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(core_count)
    return 1 - statistics.mean(busy_percents[core] for core in allowed_cores if core < core_count) / 100


def _get_gpu_idle_fraction(sampler: subprocess.Popen[str]) -> float | None:
    sampler.terminate()
    samples = [int(text) for text in sampler.communicate()[0].split() if text.isdigit()]
    return 1 - statistics.mean(samples[len(samples) // 2 :]) / 100 if samples else None


def get_peak_resident_bytes() -> int:
    """Return this process's peak resident set size."""
    status_path = Path("/proc/self/status")
    # On Linux, getrusage would include the parent's peak.
    if status_path.exists() and (peak_text := status_path.read_text().partition("VmHWM:")[2]):
        return 1024 * int(peak_text.split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
