"""Displaying a study's progress: a bar in a terminal or a notebook, and log lines otherwise."""

import collections
import logging
import sys
import threading
import time
from dataclasses import dataclass

from tqdm import tqdm

from ltd_jax.training.monitor import ProgressEvent

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10.0
_THROUGHPUT_WINDOW_SECONDS = 10.0
_MIN_ESTIMATE_SECONDS = 2.0  # Throughput is unrepresentative until the chunks have grown.
_WARNING_DELAY_SECONDS = 12.0
_LONG_STUDY_SECONDS = 3600.0


@dataclass
class RunProgress:
    model_name: str
    target_step: int
    step_cost: int  # In any unit that is roughly proportional to time.
    step: int = 0


class ProgressDisplay:
    def __init__(self, runs: dict[str, RunProgress], worker_count: int) -> None:
        self._runs, self._worker_count, self._lock = runs, worker_count, threading.Lock()
        self._total_steps = sum(run.target_step for run in runs.values())
        self._cost_by_model: collections.Counter[str] = collections.Counter()
        self._seconds_by_model: dict[str, float] = collections.defaultdict(float)
        self._recent_token_counts: collections.deque[tuple[float, int]] = collections.deque()
        self._accuracy_by_run: dict[str, float] = {}
        self._latest_event: ProgressEvent | None = None
        self._start_time, self._last_log_time, self._has_warned = 0.0, -_LOG_INTERVAL_SECONDS, False
        self._bar = None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            bar_format = "{percentage:3.0f}%|{bar:12}| {desc}"
            self._bar = tqdm(total=self._total_steps, bar_format=bar_format, leave=False, dynamic_ncols=True)

    def record_event(self, event: ProgressEvent) -> None:
        with self._lock:
            for name in event.run_names:
                run = self._runs[name]
                if event.seconds and event.step is not None:
                    self._cost_by_model[run.model_name] += (event.step - run.step) * run.step_cost
                    self._seconds_by_model[run.model_name] += event.seconds / len(event.run_names)
                run.step = run.step if event.step is None else event.step
                if event.accuracy is not None:
                    self._accuracy_by_run[name] = event.accuracy
            if event.seconds:
                self._start_time = self._start_time or time.monotonic() - event.seconds
                self._recent_token_counts.append((time.monotonic(), event.token_count))
                self._latest_event = event

    def refresh(self) -> None:
        with self._lock:
            if not self._latest_event:
                return
            now, remaining_seconds = time.monotonic(), self._estimate_remaining_seconds()
            line = self._format_line(self._latest_event, now, remaining_seconds)
            completed_steps = sum(run.step for run in self._runs.values())
        if self._bar is not None:
            self._bar.n = completed_steps
            self._bar.set_description_str(line)
        elif now - self._last_log_time >= _LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.info("%3.0f%%  %s", 100 * completed_steps / self._total_steps, line)
        is_long = now - self._start_time > _WARNING_DELAY_SECONDS and remaining_seconds > _LONG_STUDY_SECONDS
        if is_long and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This will take about %.1f hours on this device. --config=quick takes minutes. "
                "Ctrl-C saves, and the same command resumes.",
                remaining_seconds / 3600,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _format_line(self, event: ProgressEvent, now: float, remaining_seconds: float) -> str:
        elapsed_seconds, token_counts = now - self._start_time, self._recent_token_counts
        while token_counts and token_counts[0][0] < now - _THROUGHPUT_WINDOW_SECONDS:
            token_counts.popleft()
        throughput = sum(count for _, count in token_counts) / min(
            elapsed_seconds, _THROUGHPUT_WINDOW_SECONDS
        )
        accuracies = [
            self._accuracy_by_run[name] for name in event.run_names if name in self._accuracy_by_run
        ]
        validation = f"{sum(accuracies) / len(accuracies):.1f}%" if accuracies else "-"
        other_runs = f" and {len(event.run_names) - 1} more" if len(event.run_names) > 1 else ""
        remaining = (
            tqdm.format_interval(remaining_seconds) if elapsed_seconds > _MIN_ESTIMATE_SECONDS else "?"
        )
        return (
            f"{remaining} left, {tqdm.format_sizeof(throughput)} tokens/s, loss {event.loss:.3f}, "
            f"validation {validation} ({event.run_names[0]}{other_runs}, step {event.step:,})"
        )

    def _estimate_remaining_seconds(self) -> float:
        """A model that has not started is assumed to have the mean speed per unit of cost."""
        mean_unit_seconds = sum(self._seconds_by_model.values()) / max(self._cost_by_model.total(), 1)
        unit_seconds = {
            name: self._seconds_by_model[name] / cost for name, cost in self._cost_by_model.items() if cost
        }
        run_seconds = [
            (run.target_step - run.step) * run.step_cost * unit_seconds.get(run.model_name, mean_unit_seconds)
            for run in self._runs.values()
        ]
        return sum(run_seconds) / min(self._worker_count, max(1, sum(map(bool, run_seconds))))
