"""Saving and restoring one run's checkpoints, with Orbax.

A checkpoint is Orbax's directory in one zip archive, so that storing it is one atomic write or one request.
Orbax only accesses a temporary local directory. Format 1 stored the directory as it is.
"""

import errno
import functools
import hashlib
import io
import logging
import os
import re
import sys
import threading
import zipfile
from typing import Any

import jax
import numpy as np
from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.training.train_state import Checkpoint

logger = logging.getLogger(__name__)

_MAX_CHECKPOINT_COUNT = 2
_NAME_PATTERN = re.compile(r"step-(\d+)(\.zip)?")
_INTERRUPTED_FORMAT_1_PATTERN = re.compile(r"step-\d+\.orbax-checkpoint-tmp.*")
_DIGEST_LENGTH = 64
_orbax_lock = threading.Lock()


class _CorruptCheckpointError(Exception):
    """A checkpoint was read completely, and its content is invalid."""


def save_checkpoint(directory: epath.Path, checkpoint: Checkpoint) -> None:
    files.write_bytes(directory / f"step-{checkpoint.step}.zip", _serialize_checkpoint(checkpoint))


def prune_checkpoints(directory: epath.Path, saved_step: int) -> None:
    """Delete the checkpoints before `saved_step`, except the newest of them. Later ones are never deleted."""
    paths = files.list_children(directory)
    up_to_saved = [path for step, path in _sort_checkpoints(paths) if step <= saved_step]
    interrupted = [path for path in paths if _INTERRUPTED_FORMAT_1_PATTERN.fullmatch(path.name)]
    files.map_parallel(files.remove_path, up_to_saved[_MAX_CHECKPOINT_COUNT:] + interrupted)


def has_checkpoint(directory: epath.Path) -> bool:
    return bool(_sort_checkpoints(files.list_children(directory)))


def restore_checkpoint(directory: epath.Path, quarantine_corrupt: bool = False) -> Checkpoint | None:
    """The newest intact checkpoint in `directory`, or None.

    With `quarantine_corrupt`, which needs the workdir's lock, each newer corrupt checkpoint is renamed.

    Raises:
        OSError: a read failed. That never counts as corruption.
    """
    candidates = _sort_checkpoints(files.list_children(directory))
    for index, (_, path) in enumerate(candidates):
        archive = path.read_bytes() if path.suffix == ".zip" else _create_archive(files.read_tree(path))
        try:
            return _deserialize_checkpoint(archive, path)
        except _CorruptCheckpointError:
            fallback = f"step {candidates[index + 1][0]:,}" if index + 1 < len(candidates) else "the start"
            logger.warning("The checkpoint %s is damaged. Falling back to %s.", path, fallback)
        if quarantine_corrupt:
            # The digest distinguishes different corrupt checkpoints of one step.
            quarantine_path = directory / f"damaged-{path.stem}-{_compute_digest(archive)[:8].decode()}.zip"
            files.write_bytes(quarantine_path, archive)
            files.remove_path(path)
            logger.warning("It is kept as %s.", quarantine_path.name)
    return None


def _sort_checkpoints(paths: list[epath.Path]) -> list[tuple[int, epath.Path]]:
    """The checkpoints among `paths` with their steps, newest first."""
    matches = [(_NAME_PATTERN.fullmatch(path.name), path) for path in paths]
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    arrays = checkpoint.to_arrays()
    with _orbax_lock, files.create_temporary_directory() as temporary_directory:
        directory = temporary_directory / "checkpoint"
        try:
            _create_checkpointer().save(directory, arrays | {"checksum": _compute_checksum(arrays)})
        except ValueError as error:
            code = _get_error_code(error)
            cause = os.strerror(code) if code else str(error).partition(" [")[0]
            raise OSError(code, cause) from error
        # Orbax writes the absolute path into this marker, and a workdir contains no absolute path.
        return _create_archive(files.read_tree(directory) | {"commit_success.txt": b"Committed.\n"})


def _deserialize_checkpoint(archive: bytes, path: epath.Path) -> Checkpoint:
    if _compute_digest(memoryview(archive)[:-_DIGEST_LENGTH]) != archive[-_DIGEST_LENGTH:]:
        raise _CorruptCheckpointError
    with _orbax_lock, files.create_temporary_directory() as temporary_directory:
        directory, checkpointer = temporary_directory / "checkpoint", _create_checkpointer()
        zipfile.ZipFile(io.BytesIO(archive)).extractall(directory)
        try:
            arrays = checkpointer.restore(directory)
            # Orbax restores flipped bits without an error, and format 1 has no other checksum.
            if not np.array_equal(arrays.pop("checksum"), _compute_checksum(arrays)):
                raise ValueError("checksum mismatch")
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # Corruption can surface as any error, from JSON to zstd.
            if (code := _get_error_code(error)) and code != errno.ENOENT:
                raise OSError(code, os.strerror(code)) from error
            if path.suffix != ".zip":
                raise _CorruptCheckpointError from error
            raise UserError(
                f"The checkpoint {path} is intact, but Orbax cannot read it ({error!s:.200}). "
                "Install the version of orbax-checkpoint that wrote it, or a later one."
            ) from error
    return Checkpoint.from_arrays(arrays)


def _get_error_code(error: Exception) -> int | None:
    """The errno behind `error`. TensorStore reports one in the text of a ValueError."""
    match = re.search(r"os_error_code='(\d+)'", str(error))
    return int(match[1]) if match else getattr(error, "errno", None)


def _create_archive(contents: dict[str, bytes]) -> bytes:
    """A zip file whose comment, its last bytes, is the SHA-256 of all the bytes before."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = bytes(_DIGEST_LENGTH)
        for name, content in contents.items():
            archive.writestr(name, content)
    with buffer.getbuffer() as view:
        view[-_DIGEST_LENGTH:] = _compute_digest(view[:-_DIGEST_LENGTH])
    return buffer.getvalue()


def _compute_digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _compute_checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _create_checkpointer() -> Any:
    import orbax.checkpoint as ocp

    _suppress_orbax_tracebacks()
    # Each process reads or writes independently: a checkpoint has no sharded array.
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@functools.cache
def _suppress_orbax_tracebacks() -> None:
    """A failed read or write is reported in one message. Orbax would add a traceback for each array."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: "tensorstore_spec" not in record.getMessage())
    previous_hook = sys.unraisablehook

    def filter_unraisable(unraisable: Any) -> None:
        # The other arrays' transfers call back after the first failure has closed Orbax's event loop.
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = filter_unraisable
