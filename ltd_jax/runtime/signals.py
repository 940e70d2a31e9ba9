"""SIGTERM and Ctrl-C set a flag, which the program polls wherever it can stop without losing work.

A handler that raised would run inside whatever code the main thread is executing. In a garbage-collection
callback or a destructor Python discards the exception, and the signal with it.

Code that cannot poll, such as an import or a compilation, holds no unsaved work. A watchdog thread ends the
process there. Code that does hold unsaved work declares it with `delay_exit`.
"""

import contextlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from ltd_jax.errors import TerminationRequested

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
SIGTERM_TIMEOUT_SECONDS = 25.0  # A spot VM, and Slurm by default, send SIGKILL after 30 s.
_GRACE_PERIOD_SECONDS = 1.0  # For the command to return by itself once nothing delays the exit.
_DEBOUNCE_SECONDS = 0.5  # A wrapper may forward a Ctrl-C that the terminal has already sent to us.
_CLEANUP_TIMEOUT_SECONDS = 2.0
_WATCHDOG_SENTINEL = 0  # No signal has this number.

_received: list[signal.Signals] = []
_exit_delays: list[float] = []  # The timeout of each active `delay_exit`.
_cleanups: list[Callable[[], object]] = []
_exit_functions: list[Callable[[], NoReturn]] = []
_exit_lock = threading.Lock()


def _record_signal(signal_number: int, _frame: object = None) -> None:
    _received.append(signal.Signals(signal_number))


def get_stop_signal() -> signal.Signals | None:
    """The first signal that requested a stop, or None."""
    return _received[0] if _received else None


def is_stop_requested() -> bool:
    return bool(_received)


def raise_if_stop_requested() -> None:
    """Raise TerminationRequested after a stop signal. Call this every few seconds of work, on any thread."""
    if _received:
        raise TerminationRequested


@contextlib.contextmanager
def handle_signals() -> Iterator[None]:
    """Make SIGTERM and SIGINT set the stop flag. A no-op on any thread but the main one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A shell starts background jobs with SIGINT ignored, so that Ctrl-C does not reach them.
    is_background = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    handled_signals = [signal.SIGTERM] if is_background else STOP_SIGNALS
    previous_handlers = {number: signal.signal(number, _record_signal) for number in handled_signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if _record_signal not in previous_handlers.values():
            _received.clear()


def ignore_signals() -> None:
    """Ignore SIGTERM and SIGINT for the rest of the process, also after `handle_signals` ends."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def delay_exit(timeout_seconds: float | None = None) -> contextlib.AbstractContextManager[None]:
    """Keep the watchdog waiting during the block, for up to `timeout_seconds` after a SIGTERM."""
    return _register_during_block(_exit_delays, timeout_seconds or SIGTERM_TIMEOUT_SECONDS)


def clean_up_on_exit(cleanup: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Call `cleanup` if the watchdog ends the process during the block, which skips `finally` clauses."""
    return _register_during_block(_cleanups, cleanup)


@contextlib.contextmanager
def _register_during_block[T](registry: list[T], item: T) -> Iterator[None]:
    registry.append(item)
    try:
        yield
    finally:
        registry.remove(item)


@contextlib.contextmanager
def allow_forced_exit(exit_process: Callable[[], NoReturn]) -> Iterator[None]:
    """Let a running watchdog call `exit_process` during the block. The block then never returns."""
    _exit_functions.append(exit_process)
    try:
        yield
    finally:
        with _exit_lock:
            _exit_functions.remove(exit_process)


@contextlib.contextmanager
def run_watchdog() -> Iterator[None]:
    """After a signal, force the exit once no unsaved work remains, or on a second Ctrl-C.

    Use this on the main thread, inside `handle_signals`.
    """
    # Python runs a handler only between the main thread's bytecodes, but writes to this pipe at once.
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    previous_descriptor = signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)

    def exit_when_due() -> None:
        _wait_until_exit_is_due(read_descriptor)
        with _exit_lock:
            for exit_process in _exit_functions:
                cleanup_thread = threading.Thread(target=_run_cleanups, daemon=True)
                cleanup_thread.start()
                cleanup_thread.join(_CLEANUP_TIMEOUT_SECONDS)
                exit_process()

    watchdog = threading.Thread(target=exit_when_due, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        os.write(write_descriptor, bytes([_WATCHDOG_SENTINEL]))
        watchdog.join()
        os.close(read_descriptor)
        os.close(write_descriptor)


def _wait_until_exit_is_due(wakeup_descriptor: int) -> None:
    """Record signals from `wakeup_descriptor` until an exit must be forced or the sentinel arrives."""
    arrival_times: dict[int, float] = {}  # Of each signal's first delivery.
    idle_start_time = 0.0  # Since when a signal is pending and nothing delays the exit.
    while True:
        is_readable = select.select([wakeup_descriptor], [], [], 0.05 if arrival_times else None)[0]
        now = time.monotonic()
        if _exit_delays or not arrival_times:
            idle_start_time = now
        number = os.read(wakeup_descriptor, 1)[0] if is_readable else None
        if number == _WATCHDOG_SENTINEL:
            return
        if number is not None and number in STOP_SIGNALS:
            _record_signal(number)
            is_repeated = now - arrival_times.setdefault(number, now) > _DEBOUNCE_SECONDS
            if is_repeated and number == signal.SIGINT:
                return
        timeout_seconds = max([SIGTERM_TIMEOUT_SECONDS, *_exit_delays])
        has_timed_out = now - arrival_times.get(signal.SIGTERM, now) > timeout_seconds
        if has_timed_out or now - idle_start_time > _GRACE_PERIOD_SECONDS:
            return


def _run_cleanups() -> None:
    for cleanup in reversed(_cleanups.copy()):
        with contextlib.suppress(OSError):  # Leftover files are harmless, and the next command removes them.
            cleanup()
