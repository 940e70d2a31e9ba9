"""The timing loop that both frameworks share."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from analysis.benchmark import meters

_TARGET_CHUNK_SECONDS = 1.0

type LossFetcher = Callable[[], list[float]]


class Job(Protocol):
    """Steps that run asynchronously on a device."""

    steps_per_round: int  # A round is one step per length bucket.
    param_count: int

    def dispatch_steps(self, start_step: int, stop_step: int) -> LossFetcher:
        """Enqueue the steps. The returned function waits for them and returns the first run's losses."""


@dataclass(frozen=True)
class TimingSettings:
    seconds: float  # The minimum duration of the timed steps.
    check_rounds: int  # The warm-up rounds, whose losses are compared between frameworks. At least 2.
    uses_cpu_time: bool = (
        False  # The process's CPU time, which other load barely changes, replaces wall time.
    )


@dataclass
class Timing:
    steps_per_second: float  # Summed over concurrent runs.
    compile_seconds: float
    idle_fraction: float | None
    param_count: int
    losses: list[float]
    peak_bytes: int = 0
    note: str = ""


def wait_for_exclusive_access() -> float:
    """Block until no other worker runs. Returns the seconds for which this worker has been paused.

    `worker.main` replaces this no-op in a worker that shares the machine.
    """
    return 0


def time_job(
    build_job: Callable[[], Job],
    run_count: int,
    platform: str,
    settings: TimingSettings,
    barrier: threading.Barrier | None = None,
) -> Timing:
    """Build a job, warm it up, and measure its compile time and throughput.

    Args:
        build_job: Returns the job. Its duration counts as compile time.
        run_count: The number of runs that one step of the job advances.
        platform: "cpu" or "gpu".
        settings: The lengths of the warm-up and of the measurement.
        barrier: Synchronizes jobs that share the device, so that they are timed over the same interval.
    """
    get_time = time.process_time if settings.uses_cpu_time else time.perf_counter
    try:
        setup_start_time = get_time()
        job = build_job()
        losses = job.dispatch_steps(0, job.steps_per_round)()
        setup_seconds = get_time() - setup_start_time - wait_for_exclusive_access()
        warmup_start_time, step = get_time(), job.steps_per_round * settings.check_rounds
        losses += job.dispatch_steps(job.steps_per_round, step)()
        round_seconds = (get_time() - warmup_start_time) / (settings.check_rounds - 1)
    except BaseException:
        if barrier:
            barrier.abort()
        raise
    chunk_seconds = min(_TARGET_CHUNK_SECONDS, settings.seconds / 3)
    steps_per_chunk = job.steps_per_round * max(1, int(chunk_seconds / round_seconds))
    if barrier:
        barrier.wait()

    with meters.monitor_idle_time(platform, settings.seconds) as get_idle_fraction:
        start_step, start_time = step, get_time()
        fetch_current: LossFetcher = list
        while step == start_step or get_time() - start_time < settings.seconds:
            # Dispatching a chunk before awaiting the previous one keeps the device busy.
            fetch_previous, fetch_current = fetch_current, job.dispatch_steps(step, step + steps_per_chunk)
            fetch_previous()
            step += steps_per_chunk
        fetch_current()
        steps_per_second = (step - start_step) / (get_time() - start_time)
        compile_seconds = max(0.0, setup_seconds - job.steps_per_round / steps_per_second)
        return Timing(
            run_count * steps_per_second, compile_seconds, get_idle_fraction(), job.param_count, losses
        )


def merge_concurrent_timings(timings: list[Timing]) -> Timing:
    """Merge the timings of concurrent jobs into the first, and return it."""
    merged = timings[0]
    merged.steps_per_second = sum(timing.steps_per_second for timing in timings)
    merged.compile_seconds = max(timing.compile_seconds for timing in timings)
    merged.peak_bytes = sum(timing.peak_bytes for timing in timings)
    return merged
