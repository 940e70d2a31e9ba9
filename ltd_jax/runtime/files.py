"""File operations on local paths and on gs://. Every write is atomic."""

import contextlib
import errno
import importlib.util
import json
import os
import re
import stat
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath
from etils.epath import gpath

from ltd_jax.errors import UserError
from ltd_jax.runtime import signals

PARTIAL_FILE_PREFIX = ".ltd-partial-"
PARTIAL_FILE_PATTERN = re.compile(re.escape(PARTIAL_FILE_PREFIX) + "[0-9a-f]{32}")
_MAX_PARALLEL_REQUESTS = 32

# Each is called with the path before every write, and raises to prevent it. A workdir's lock adds one.
write_guards: list[Callable[[epath.Path], None]] = []


class LocalPath(gpath.PosixGPath):
    """Raises where etils returns False, which would report an I/O error as a missing file."""

    def exists(self) -> bool:
        return self._get_mode() != 0

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._get_mode())

    def _get_mode(self) -> int:
        """`st_mode`, or 0 if the path does not exist."""
        try:
            return os.stat(self).st_mode
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return 0
            raise


def is_local(path: epath.Path) -> bool:
    return "://" not in str(path)


def resolve_path(path: epath.PathLike) -> epath.Path:
    """Convert a user's `path` to an absolute `LocalPath` or a `BucketPath`.

    Raises:
        UserError: `path` is empty, has another URL scheme, or is on gs:// while gcsfs is not installed.
    """
    text = os.fspath(path)
    if not text or "\0" in text or ("://" in text and not text.startswith("gs://")):
        raise UserError(f"Unsupported path {text!r}: expected a local path or gs://BUCKET/PREFIX.")
    if not text.startswith("gs://"):
        return LocalPath(text).expanduser().resolve()
    if not importlib.util.find_spec("gcsfs"):
        raise UserError(f"{text} needs the package gcsfs. Install ltd-jax with its gcs extra.")
    from ltd_jax.runtime.bucket import BucketPath

    return BucketPath(text)


def list_children(directory: epath.Path) -> list[epath.Path]:
    """The entries of `directory`, sorted by name. Empty if it does not exist."""
    try:
        return sorted(directory.iterdir(), key=str)
    except (FileNotFoundError, NotADirectoryError):
        return []


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map `function` over `items` on threads. All calls end before the first error is raised."""
    with ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]


def _list_files(directory: epath.Path) -> list[epath.Path]:
    """Every file under `directory`, at any depth. Links are not followed."""
    paths_by_child = map_parallel(
        lambda path: _list_files(path) if _is_real_directory(path) else [path], list_children(directory)
    )
    return [path for paths in paths_by_child for path in paths]


def read_tree(directory: epath.Path) -> dict[str, bytes]:
    """The content of every file under `directory`, by relative path."""
    paths = _list_files(directory)
    names = [str(path).removeprefix(f"{directory}/") for path in paths]
    return dict(zip(names, map_parallel(lambda path: path.read_bytes(), paths), strict=True))


def write_tree(directory: epath.Path, contents: dict[str, bytes]) -> None:
    """The inverse of `read_tree`. Each file is written atomically, but the tree is not."""
    map_parallel(lambda name: write_bytes(directory / name, contents[name]), contents)


def remove_path(path: epath.Path) -> None:
    """Delete a file, or a directory with its contents."""
    if not _is_real_directory(path):
        path.unlink(missing_ok=True)
    elif is_local(path):
        path.rmtree()
    else:
        map_parallel(lambda file: file.unlink(), _list_files(path))


@contextlib.contextmanager
def create_temporary_directory() -> Iterator[epath.Path]:
    """Yield a local directory for a library that cannot write to a bucket, or cannot write atomically."""
    # After a failed write, TensorStore's other threads still create files. A cleanup that races with them
    # must not replace the write's own error.
    directory = tempfile.TemporaryDirectory(prefix="ltd-jax-", ignore_cleanup_errors=True)
    with directory, signals.clean_up_on_exit(directory.cleanup):
        try:
            yield LocalPath(directory.name)
        except OSError as error:
            if not str(error.filename or directory.name).startswith(directory.name):
                raise
            cause = f"{error.strerror or error} (in the temporary directory, which TMPDIR sets)"
            raise OSError(error.errno, cause, tempfile.gettempdir()) from error


def _is_real_directory(path: epath.Path) -> bool:
    """Whether `path` is a directory and not a link to one."""
    return path.is_dir() and not (is_local(path) and os.path.islink(path))


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Replace `path` atomically, so that a kill or a full disk leaves the old file or the new."""
    write_parts(path, [content])


def write_parts(path: epath.Path, parts: Iterable[bytes]) -> None:
    """Like `write_bytes` for the concatenation of `parts`, which are streamed to a local file."""
    for guard in write_guards.copy():
        guard(path)
    if not is_local(path):
        # An upload is atomic.
        resolve_path(path).write_bytes(b"".join(parts))
        return
    partial_path = path.parent / f"{PARTIAL_FILE_PREFIX}{uuid.uuid4().hex}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with signals.clean_up_on_exit(partial_path.unlink), open(partial_path, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


def write_json(path: epath.Path, content: Any) -> None:
    """Write `content` atomically, with its keys in their given order."""
    write_bytes(path, (json.dumps(content, indent=1) + "\n").encode())


def read_json(path: epath.Path) -> Any:
    """Parse the file `path`. Raises UserError if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Repair it, or restore it from a copy."
        ) from None


def sanitize_filename(text: str) -> str:
    """Convert `text` to a file name without separators. A checksum keeps altered names distinct."""
    sanitized = re.sub(r"[^A-Za-z0-9_=,.+-]+", "-", text).strip(".-")[:100]
    return sanitized if sanitized == text else f"{sanitized}-{zlib.crc32(text.encode()):08x}".lstrip("-")
