"""Measuring a benchmark case in a worker process."""

import dataclasses
import threading
from dataclasses import dataclass, field
from pathlib import Path

from analysis.benchmark import scans
from analysis.benchmark.cases import SCAN, BenchmarkCase, DeviceInfo
from analysis.benchmark.processes import MeasurementError, WorkerManager
from analysis.benchmark.results import BenchmarkResult
from analysis.benchmark.timing import Timing, TimingSettings
from analysis.benchmark.workload import build_workload

# Makes glibc retain freed memory, as tcmalloc does, so that a step incurs no page faults.
_TUNED_CPU_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}
# By default, nine CUDA streams would share eight hardware queues.
_TUNED_GPU_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}


def probe_device(workers: WorkerManager, platform: str, precision: str) -> DeviceInfo:
    """Identify the device for `platform` ("auto", "cpu" or "gpu") and measure its peak rates.

    Raises:
        MeasurementError: JAX cannot use the device.
    """
    return DeviceInfo(**workers.run_request({"precision": precision}, get_device_environment(platform)))


def get_device_environment(platform: str) -> dict[str, str]:
    """Return the environment variables that make a worker's JAX use `platform`."""
    gpu_environment = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {"cpu": {"JAX_PLATFORMS": "cpu"}, "gpu": gpu_environment}.get(platform, {})


@dataclass(frozen=True)
class BenchmarkRunner:
    """Measures cases on one device. Up to `job_count` threads may call `measure_case` at once."""

    workers: WorkerManager
    device: DeviceInfo
    settings: TimingSettings
    job_count: int
    workload_directory: Path
    torch_cache_directory: Path | None
    timeout: float | None = None  # In seconds. None selects the default of `workers`.
    _workload_lock: threading.Lock = field(default_factory=threading.Lock)

    def measure_case(self, case: BenchmarkCase) -> BenchmarkResult:
        """Return the measurements of `case`. A failure is returned in `error`, not raised."""
        try:
            return self._measure_scan(case) if case.model == SCAN else self._measure_training(case)
        except (MeasurementError, ValueError) as error:
            return BenchmarkResult(case, error=str(error))

    def _measure_scan(self, case: BenchmarkCase) -> BenchmarkResult:
        timing = self._time_in_worker(case, workload_path=None)
        min_step_seconds = scans.get_min_transferred_bytes(case) / self.device.peak_bytes_per_second
        return self._make_result(case, timing, case.batch_size * case.seq_len, min_step_seconds)

    def _measure_training(self, case: BenchmarkCase) -> BenchmarkResult:
        run_count = case.get_concurrent_run_count(self.device.core_count)
        workload_path = self.workload_directory / f"{case.model}-{case.width}-{run_count}.npz"
        with self._workload_lock:
            workload = build_workload(dataclasses.replace(case, side="ours", variant="default"), run_count)
            if case.side != "ours" and not workload_path.exists():
                workload.save(workload_path)
        timing = self._time_in_worker(case, workload_path)
        expected_param_count = workload.static_config.model.param_count
        if timing.param_count != expected_param_count:
            raise MeasurementError(f"expected {expected_param_count} parameters, got {timing.param_count}")
        flops_per_step = workload.tokens_per_step * workload.flops_per_token
        min_step_seconds = flops_per_step / self.device.peak_flops_per_second
        return self._make_result(case, timing, workload.tokens_per_step, min_step_seconds)

    def _time_in_worker(self, case: BenchmarkCase, workload_path: Path | None) -> Timing:
        environment = get_device_environment(case.platform)
        if case.side == "tuned":
            environment |= _TUNED_CPU_ENVIRONMENT if case.platform == "cpu" else _TUNED_GPU_ENVIRONMENT
        if case.is_compiled:
            thread_count = max(1, self.device.core_count // self.job_count)
            environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(thread_count)
        if case.is_compiled and self.torch_cache_directory:
            cache_directory = str(self.torch_cache_directory.resolve())
            environment |= dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], cache_directory)
        request = {
            "case": case,
            "settings": self.settings,
            "core_count": self.device.core_count,
            "workload_path": workload_path,
            "needs_exclusive_access": self.job_count > 1,
        }
        return Timing(**self.workers.run_request(request, environment, self.timeout))

    def _make_result(
        self, case: BenchmarkCase, timing: Timing, tokens_per_step: float, min_step_seconds: float
    ) -> BenchmarkResult:
        uses_cache = case.is_compiled and self.torch_cache_directory
        notes = [timing.note, "compiled with a persistent cache" if uses_cache else ""]
        notes.append("in CPU time" if self.settings.uses_cpu_time else "")
        return BenchmarkResult(
            case,
            tokens_per_second=timing.steps_per_second * tokens_per_step,
            peak_rate_fraction=timing.steps_per_second * min_step_seconds,
            idle_fraction=timing.idle_fraction,
            peak_megabytes=timing.peak_bytes / 1e6,
            compile_seconds=timing.compile_seconds,
            param_count=timing.param_count,
            losses=tuple(timing.losses),
            steps_per_round=len(timing.losses) // self.settings.check_rounds,
            note=", ".join(filter(None, notes)),
        )
