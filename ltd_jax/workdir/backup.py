"""A copy of a local workdir on storage where every write uses quota, such as Google Drive.

Drive keeps deleted files in its trash, where they count against the quota. A study therefore trains on local
disk, and the backup receives its results and, at a limited rate, its checkpoints. It is a valid workdir.
"""

import contextlib
import filecmp
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import access, layout

logger = logging.getLogger(__name__)

CHECKPOINT_BYTES_PER_SECOND = 4_000_000 / 60  # 120 MB in 30 minutes.
UPDATE_INTERVAL_SECONDS = 15.0
_CHECKPOINT_PATTERN = re.compile(r"step-(\d+)(\.(?!damaged|tmp)\w+)?")


@contextlib.contextmanager
def back_up_workdir(
    workdir: str | os.PathLike[str], backup_directory: str | os.PathLike[str] | None
) -> Iterator[None]:
    """Restore what `workdir` lacks from `backup_directory`, and update that during the block and after it.

    Does nothing if `backup_directory` is None.

    Raises:
        UserError: The directories overlap or hold different experiments, or the backup is locked.
    """
    if backup_directory is None:
        yield
        return
    backup, stop_requested = WorkdirBackup(Path(workdir), Path(backup_directory)), threading.Event()

    def update_periodically() -> None:
        while not stop_requested.wait(UPDATE_INTERVAL_SECONDS):
            try:
                backup.update_backup(elapsed_seconds=time.monotonic() - start_time)
            except OSError as error:  # Training continues, and the last update raises if the error persists.
                logger.warning("Could not update the backup in %s: %s", backup_directory, error)

    with access.open_workdir(files.resolve_path(backup_directory)):
        backup.restore_workdir()
        start_time, thread = time.monotonic(), threading.Thread(target=update_periodically, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_requested.set()
            thread.join()
            backup.update_backup(elapsed_seconds=None)


class WorkdirBackup:
    """Copies between `workdir` and `backup_directory`. The caller holds the lock of `backup_directory`."""

    def __init__(self, workdir: Path, backup_directory: Path) -> None:
        self._workdir = workdir.expanduser().resolve()
        self._backup_directory = backup_directory.expanduser().resolve()
        if self._workdir.is_relative_to(self._backup_directory) or self._backup_directory.is_relative_to(
            self._workdir
        ):
            raise UserError(
                f"The backup {backup_directory} overlaps the workdir {workdir}. Give separate directories."
            )
        self._copied_checkpoint_bytes = 0
        self._checkpoint_copy_times: dict[str, float] = {}  # The latest `elapsed_seconds`, by run name.
        self._copied_versions: dict[Path, tuple[int, int]] = {}  # Modification time and size, by source.

    def restore_workdir(self) -> None:
        """Copy to the workdir each file that it lacks, and each checkpoint that is newer than its own."""
        run_pairs = [
            (backup_run, self._workdir / layout.RUNS_DIRECTORY / backup_run.name)
            for backup_run in _list_runs(self._backup_directory)
        ]
        for backup_run, local_run in run_pairs:
            configs = backup_run / layout.CONFIG_FILE, local_run / layout.CONFIG_FILE
            if (
                _has_output(backup_run)
                and _has_output(local_run)
                and not filecmp.cmp(*configs, shallow=False)
            ):
                raise UserError(
                    f"{local_run} and its backup {backup_run} have different configs. Nothing was copied. "
                    "Delete one of them, or give another workdir."
                )
        # The marker comes first: `open_workdir` rejects a directory that has runs and no marker.
        for source in _list_study_files(self._backup_directory):
            if not (destination := self._workdir / source.relative_to(self._backup_directory)).exists():
                _copy_file(source, destination)
        for backup_run, local_run in run_pairs:
            should_overwrite = not _has_output(local_run)
            for source in _list_run_files(backup_run):
                destination = local_run / source.relative_to(backup_run)
                if should_overwrite or not destination.exists():
                    _copy_file(source, destination)
            if checkpoint := _find_newer_checkpoint(backup_run, local_run):
                _copy_checkpoint(checkpoint, local_run)

    def update_backup(self, elapsed_seconds: float | None) -> None:
        """Copy changed results, and as many checkpoints as `elapsed_seconds` allows. None allows all."""
        local_runs = _list_runs(self._workdir)
        run_files = [path for local_run in local_runs for path in _list_run_files(local_run)]
        for source in [*run_files, *_list_study_files(self._workdir)]:
            self._copy_if_changed(source)
        self._copy_checkpoints(local_runs, elapsed_seconds)

    def _copy_if_changed(self, source: Path) -> None:
        file_status, destination = source.stat(), self._backup_directory / source.relative_to(self._workdir)
        version = file_status.st_mtime_ns, file_status.st_size
        if self._copied_versions.get(source) == version:
            return
        if not (destination.exists() and filecmp.cmp(source, destination, shallow=False)):
            _copy_file(source, destination)
            if source.name == layout.OUTCOMES_FILE:
                _remove_checkpoints(destination.parent, keep=None)
        self._copied_versions[source] = version

    def _copy_checkpoints(self, local_runs: list[Path], elapsed_seconds: float | None) -> None:
        """Copy the latest checkpoint of each unfinished run, least recently copied first."""
        for local_run in sorted(local_runs, key=lambda run: self._checkpoint_copy_times.get(run.name, 0.0)):
            backup_run = self._backup_directory / layout.RUNS_DIRECTORY / local_run.name
            if (local_run / layout.OUTCOMES_FILE).exists():
                continue
            if not (checkpoint := _find_newer_checkpoint(local_run, backup_run)):
                continue
            with tempfile.TemporaryDirectory() as staging_directory:
                # The study prunes checkpoints concurrently, so a complete one is staged before the slow copy.
                try:
                    staged = _copy_checkpoint(checkpoint, Path(staging_directory))
                except (FileNotFoundError, shutil.Error):
                    if elapsed_seconds is None:
                        raise
                    continue
                byte_count = sum(
                    path.stat().st_size for path in [staged, *staged.rglob("*")] if path.is_file()
                )
                if elapsed_seconds is not None:
                    # Skipping to a smaller checkpoint would starve this run.
                    max_bytes = elapsed_seconds * CHECKPOINT_BYTES_PER_SECOND
                    if self._copied_checkpoint_bytes + byte_count > max_bytes:
                        return
                    self._checkpoint_copy_times[local_run.name] = elapsed_seconds
                self._copied_checkpoint_bytes += byte_count
                _remove_checkpoints(backup_run, keep=_copy_checkpoint(staged, backup_run))


def _list_runs(workdir: Path) -> list[Path]:
    return sorted(path.parent for path in workdir.glob(f"{layout.RUNS_DIRECTORY}/*/{layout.CONFIG_FILE}"))


def _list_study_files(workdir: Path) -> list[Path]:
    names = (
        layout.MARKER_FILE,
        layout.RESULTS_FILE,
        layout.DIAGNOSIS_TABLE_FILE,
        layout.TRIALS_FILE,
        layout.TUNED_FILE,
    )
    paths = [*(workdir / name for name in names), *workdir.glob(f"{layout.REPORT_DIRECTORY}/*")]
    return [path for path in paths if _is_complete_file(path)]


def _list_run_files(run_directory: Path) -> list[Path]:
    """A run's files other than checkpoints. The outcomes are last, because they mark it as finished."""
    outcomes_path = run_directory / layout.OUTCOMES_FILE
    is_finished = outcomes_path.exists()  # Before the listing, which then includes every earlier file.
    paths = [*run_directory.glob("*"), *run_directory.glob(f"{layout.TENSORBOARD_DIRECTORY}/*")]
    other_paths = [path for path in paths if _is_complete_file(path) and path.name != layout.OUTCOMES_FILE]
    return [*other_paths, outcomes_path] if is_finished else other_paths


def _is_complete_file(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(files.PARTIAL_FILE_PREFIX)


def _has_output(run_directory: Path) -> bool:
    has_results = any((run_directory / name).exists() for name in (layout.OUTCOMES_FILE, layout.SUMMARY_FILE))
    return has_results or bool(_get_checkpoints_by_step(run_directory))


def _get_checkpoints_by_step(run_directory: Path) -> dict[int, Path]:
    paths = run_directory.glob(f"{layout.CHECKPOINTS_DIRECTORY}/*")
    return {int(match[1]): path for path in paths if (match := _CHECKPOINT_PATTERN.fullmatch(path.name))}


def _find_newer_checkpoint(source_run: Path, destination_run: Path) -> Path | None:
    """The latest checkpoint of `source_run`, if it is newer than all those of `destination_run`."""
    checkpoints = _get_checkpoints_by_step(source_run)
    is_newer = max(checkpoints, default=-1) > max(_get_checkpoints_by_step(destination_run), default=-1)
    return checkpoints[max(checkpoints)] if is_newer else None


def _copy_file(source: Path, destination: Path) -> None:
    files.write_bytes(epath.Path(destination), source.read_bytes())


def _copy_checkpoint(checkpoint: Path, destination_run: Path) -> Path:
    """Atomically copy `checkpoint`, which is a file or a directory, and return its new path."""
    destination = destination_run / layout.CHECKPOINTS_DIRECTORY / checkpoint.name
    if checkpoint.is_dir():
        partial_path = destination.with_name(".incomplete-copy")
        shutil.rmtree(partial_path, ignore_errors=True)
        shutil.copytree(checkpoint, partial_path, copy_function=shutil.copyfile)
        partial_path.rename(destination)
    else:
        _copy_file(checkpoint, destination)
    return destination


def _remove_checkpoints(run_directory: Path, keep: Path | None) -> None:
    for path in _get_checkpoints_by_step(run_directory).values():
        if path == keep:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
