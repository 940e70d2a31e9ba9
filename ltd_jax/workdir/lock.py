"""The lock that admits one command at a time to a workdir.

Google Drive and gs:// have no file locks, so each holder keeps rewriting a lock file of its own. A file that
stops changing has expired; the clocks of two machines are never compared. A holder that was suspended, or
whose heartbeats have been failing, must renew its lock before it writes anything else.
"""

import contextlib
import json
import logging
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil
from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files, signals

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_SECONDS = 2.0
HEARTBEAT_TIMEOUT_SECONDS = 30.0
_LOCK_FILE_PATTERN = re.compile(r"\.lock-[0-9a-f]{32}")


class WorkdirLock:
    """One command's lock file. `acquire_lock` creates it and keeps it renewed."""

    def __init__(self, workdir: epath.Path) -> None:
        self.path = workdir / f".lock-{uuid.uuid4().hex}"
        self.is_lost = False  # The lock expired, and another command acquired the workdir.
        self._workdir = workdir
        self._process_start_time = psutil.Process().create_time()
        self._heartbeat_count = 0
        self._heartbeat_time = 0.0  # By the wall clock: the monotonic clock pauses while a machine sleeps.
        self._renewal_mutex = threading.Lock()

    def write_heartbeat(self) -> None:
        """Write the lock file, with content that differs from the previous heartbeat's."""
        self._heartbeat_count += 1
        start_time = time.time()
        holder = {
            "machine": _get_machine_id(),
            "pid": os.getpid(),
            "started": self._process_start_time,
            "workdir": str(self._workdir),
            "beats": self._heartbeat_count,
        }
        files.write_json(self.path, holder)
        # A write that was retried for long may have recreated a lock file that another command had removed.
        if self._heartbeat_time and self._may_have_expired() and self.list_other_locks():
            self.is_lost = True
        self._heartbeat_time = start_time

    def renew_lease(self) -> None:
        """Write a heartbeat, or set `is_lost` if another command has acquired the workdir."""
        with self._renewal_mutex:
            self.is_lost = self.is_lost or not self.path.exists()
            if not self.is_lost:
                self.write_heartbeat()

    def raise_if_lost(self) -> None:
        """Renew the lock if it may have expired. Raises UserError if another command has acquired it."""
        if self._may_have_expired():
            self.renew_lease()
        if self.is_lost:
            raise UserError(
                f"Another command took {self._workdir} while this one was suspended or could not reach it. "
                "Let that one finish."
            )

    def guard_write(self, path: epath.Path) -> None:
        """Call `raise_if_lost` if `path` is in the workdir. This is one of `files.write_guards`."""
        if str(path).startswith(f"{self._workdir}/") and not _LOCK_FILE_PATTERN.fullmatch(path.name):
            self.raise_if_lost()

    def list_other_locks(self) -> list[epath.Path]:
        """The workdir's other lock files, expired or not."""
        paths = files.list_children(self._workdir)
        return [path for path in paths if _LOCK_FILE_PATTERN.fullmatch(path.name) and path != self.path]

    def _may_have_expired(self) -> bool:
        # Half of the timeout is reserved for the write that follows.
        return abs(time.time() - self._heartbeat_time) > HEARTBEAT_TIMEOUT_SECONDS / 2


@contextlib.contextmanager
def acquire_lock(workdir: epath.Path) -> Iterator[WorkdirLock]:
    """Hold the lock of `workdir` during the block. Raises UserError if a running command holds it."""
    lock, released = WorkdirLock(workdir), threading.Event()

    def renew_periodically() -> None:
        while not released.wait(HEARTBEAT_INTERVAL_SECONDS) and not lock.is_lost:
            # The next heartbeat retries. If the error persists, `guard_write` reports it.
            with contextlib.suppress(OSError):
                lock.renew_lease()

    def release_lock() -> None:
        released.set()
        if heartbeat_thread.is_alive():
            heartbeat_thread.join()
        with contextlib.suppress(OSError):  # The lock then expires.
            lock.path.unlink(missing_ok=True)

    heartbeat_thread = threading.Thread(target=renew_periodically, daemon=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.clean_up_on_exit(release_lock))
        stack.callback(release_lock)
        while True:
            for path in lock.list_other_locks():
                _remove_expired_lock(path, workdir)
            lock.write_heartbeat()
            if not lock.list_other_locks():
                break
            # Two commands started together: both back off, and the first to retry acquires the lock.
            lock.path.unlink()
            lock = WorkdirLock(workdir)  # Its next heartbeat must not count as a renewal.
            time.sleep(random.SystemRandom().uniform(0.05, 1))
        heartbeat_thread.start()
        files.write_guards.append(lock.guard_write)
        stack.callback(files.write_guards.remove, lock.guard_write)
        yield lock


def _remove_expired_lock(path: epath.Path, workdir: epath.Path) -> None:
    """Remove the lock file `path`. Raises UserError if its holder is running."""
    try:
        is_running = _is_holder_running(path, workdir)
    except FileNotFoundError:
        return
    if is_running:
        raise UserError(
            f"Another command is using {workdir}. Wait for it, stop it, or give another --workdir."
        )
    path.unlink(missing_ok=True)


def _is_holder_running(path: epath.Path, workdir: epath.Path) -> bool:
    initial_content = path.read_bytes()
    # If the holder's process cannot be identified, its heartbeat decides.
    with contextlib.suppress(KeyError, TypeError, ValueError, psutil.AccessDenied):
        holder = json.loads(initial_content)
        if holder["machine"] == _get_machine_id():
            try:
                process = psutil.Process(holder["pid"])
                if process.status() == psutil.STATUS_ZOMBIE:
                    return False
                if process.create_time() == holder["started"] and holder["workdir"] == str(workdir):
                    return True
            except psutil.NoSuchProcess:
                return False
    logger.info(
        "%s was left locked. Waiting up to %.0f s for a heartbeat.", workdir, HEARTBEAT_TIMEOUT_SECONDS
    )
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_INTERVAL_SECONDS / 2)
        signals.raise_if_stop_requested()
        if path.read_bytes() != initial_content:
            return True
    return False


def _get_machine_id() -> str:
    """Identify the scope of our process IDs. The host name is not enough, since containers can share one."""
    boot_id_path, namespace_path = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if not boot_id_path.exists():
        return socket.gethostname()
    return f"{socket.gethostname()} {boot_id_path.read_text().strip()} {namespace_path.stat().st_ino}"
