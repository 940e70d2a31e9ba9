"""Worker processes. Several may compile at once, but each is timed while the others are paused."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from analysis.benchmark import worker

_LOGGED_LINE_COUNT = 60
_MAX_ERROR_LENGTH = 200
_CACHE_VARIABLES = ["XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]


class MeasurementError(Exception):
    """A measurement ended without a result."""


class WorkerManager:
    """Runs each request in a new process with empty compilation caches. Thread-safe.

    Args:
        timeout: The default number of seconds to wait for each message from a worker.
        log_path: The file to which the last output lines of each failed worker are appended.
    """

    def __init__(self, timeout: float, log_path: Path | None = None) -> None:
        self._timeout, self._log_path = timeout, log_path
        self._exclusive_access_lock = threading.Lock()
        self._running_pids: set[int] = set()
        self._total_paused_seconds = 0.0
        self._is_closed = False

    def run_request(
        self, request: dict[str, Any], environment: dict[str, str], timeout: float | None = None
    ) -> Any:
        """Return the response of a new worker, started with the extra variables `environment`, to `request`.

        Raises:
            MeasurementError: The worker failed or timed out, or this manager is closed.
        """
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
            cache_environment = dict.fromkeys(_CACHE_VARIABLES, cache_directory)
            inherited_environment = {
                key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"
            }
            output_path = Path(cache_directory, "log")
            connection, worker_connection = multiprocessing.Pipe()
            with self._exclusive_access_lock, worker_connection, output_path.open("w") as output:
                if self._is_closed:
                    raise MeasurementError("interrupted")
                process = subprocess.Popen(
                    [sys.executable, "-m", worker.__name__, str(worker_connection.fileno())],
                    cwd=Path(__file__).parents[2],
                    env=inherited_environment | cache_environment | environment,
                    stdout=output,
                    stderr=output,
                    pass_fds=[worker_connection.fileno()],
                    start_new_session=True,
                )
                self._running_pids.add(process.pid)
            try:
                return self._exchange_messages(process, connection, request, timeout or self._timeout)
            except (EOFError, ConnectionError):
                raise MeasurementError(self._report_failure(process, output_path)) from None
            finally:
                self._kill_worker(process)

    def close(self) -> None:
        """Kill every worker, and reject later requests."""
        self._is_closed = True
        _signal_workers(set(self._running_pids), signal.SIGKILL)

    def _exchange_messages(
        self, process: subprocess.Popen[bytes], connection: Connection, request: Any, timeout: float
    ) -> Any:
        connection.send(request)
        initial_paused_seconds = self._total_paused_seconds
        if (response := _receive_message(connection, timeout)) != worker.READY:
            return response
        paused_seconds = self._total_paused_seconds - initial_paused_seconds
        with self._exclusive_access_lock:
            with self._pause_other_workers(process.pid):
                connection.send(paused_seconds)
                response = _receive_message(connection, timeout)
            # Under the lock, because releasing the device would disturb the next measurement.
            self._kill_worker(process)
        return response

    def _report_failure(self, process: subprocess.Popen[bytes], output_path: Path) -> str:
        """Log the worker's last output lines. Returns its last exception, or else its exit status."""
        lines = output_path.read_text(errors="replace").splitlines()
        if self._log_path:
            with self._log_path.open("a") as file:
                print(*lines[-_LOGGED_LINE_COUNT:], "", sep="\n", file=file)
        error_lines = [line for line in lines if "Error" in line.partition(":")[0] and line[0] != " "]
        return [f"exit status {process.wait()}", *error_lines][-1][:_MAX_ERROR_LENGTH]

    @contextlib.contextmanager
    def _pause_other_workers(self, timed_pid: int) -> Iterator[None]:
        other_pids, start_time = self._running_pids - {timed_pid}, time.perf_counter()
        _signal_workers(other_pids, signal.SIGSTOP)
        try:
            yield
        finally:
            self._total_paused_seconds += time.perf_counter() - start_time
            _signal_workers(other_pids, signal.SIGCONT)

    def _kill_worker(self, process: subprocess.Popen[bytes]) -> None:
        _signal_workers(self._running_pids & {process.pid}, signal.SIGKILL)
        self._running_pids.discard(process.pid)
        process.wait()


def _receive_message(connection: Connection, timeout: float) -> Any:
    if not connection.poll(timeout):
        raise MeasurementError(f"timed out after {timeout:g} s")
    return connection.recv()


def _signal_workers(pids: set[int], signal_number: int) -> None:
    # Each worker leads a process group that also contains its compilers and other children.
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal_number)
