"""Opening a workdir for writing."""

import contextlib
import os
from collections.abc import Iterator

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import layout, lock

# A directory that has one of these and no marker holds files that a study would overwrite or misread.
_RESERVED_NAMES = (
    layout.RUNS_DIRECTORY,
    layout.RESULTS_FILE,
    layout.DIAGNOSIS_TABLE_FILE,
    layout.REPORT_DIRECTORY,
    layout.TRIALS_FILE,
    layout.TUNED_FILE,
    layout.CONFIG_FILE,
)


@contextlib.contextmanager
def open_workdir(workdir: epath.Path) -> Iterator[lock.WorkdirLock]:
    """Create or reopen `workdir`, remove the partial files of interrupted writes, and yield its lock.

    Raises:
        UserError: `workdir` is locked, holds unrelated files or symbolic links, or has a newer format.
    """
    _validate_workdir(workdir)
    with lock.acquire_lock(workdir) as workdir_lock:
        for path in _walk_output_directories(workdir):
            if files.PARTIAL_FILE_PATTERN.fullmatch(path.name):
                path.unlink()
        if not (workdir / layout.MARKER_FILE).exists():
            layout.write_marker(workdir)
        yield workdir_lock


def _validate_workdir(workdir: epath.Path) -> None:
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"{workdir} is a file. Give a directory as the workdir.")
    if (workdir / layout.MARKER_FILE).exists():
        layout.check_format(workdir / layout.MARKER_FILE)
    elif existing_names := [name for name in _RESERVED_NAMES if (workdir / name).exists()]:
        raise UserError(
            f"{workdir} is not a workdir, but holds {existing_names[0]}. Give a new or empty directory."
        )
    for path in _walk_output_directories(workdir):
        if os.path.islink(path):
            raise UserError(
                f"{path} is a link, so writing there could leave the workdir. Replace it with a copy."
            )


def _walk_output_directories(workdir: epath.Path) -> Iterator[epath.Path]:
    """Yield `runs`, `report` and every path below them. Skips gs://, which has no links or partial files."""
    if not files.is_local(workdir):
        return
    for root in (workdir / layout.RUNS_DIRECTORY, workdir / layout.REPORT_DIRECTORY):
        yield root
        for directory, subdirectory_names, file_names in os.walk(root):
            yield from (epath.Path(directory, name) for name in subdirectory_names + file_names)
