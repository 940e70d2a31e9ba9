"""Paths on gs://. Requests are retried. A failed one raises OSError and never reports a missing file."""

import errno
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import fsspec
import gcsfs.retry
from etils.epath import gpath, stat_utils
from google.api_core import exceptions, retry

TRANSIENT_ERROR_TIMEOUT_SECONDS = 120.0  # For 429, 5xx and network errors.
CLIENT_ERROR_TIMEOUT_SECONDS = 10.0  # For 403 and the like, which are usually permanent.
INITIAL_BACKOFF_SECONDS = 0.25

# gcsfs logs a traceback for each error that it raises. We report the last one in one line.
logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)


class BucketPath(gpath.PosixGPath):
    """Always uses gcsfs. etils prefers TensorFlow where installed, and its `is_dir` hides errors."""

    def exists(self) -> bool:
        return self._get_entry_type() is not None

    def is_dir(self) -> bool:
        return self._get_entry_type() == "directory"

    def stat(self) -> stat_utils.StatResult:
        info = self._send_request("info")
        return stat_utils.StatResult(info["type"] == "directory", info["size"], mtime=0, owner="", group="")

    def iterdir(self) -> Iterator[Self]:
        # The listing includes the path itself if that is an object or a console's directory placeholder.
        prefix = f"{str(self).removeprefix('gs://').rstrip('/')}/"
        names = [name.removeprefix(prefix) for name in self._send_request("ls") if name.startswith(prefix)]
        return (self / name for name in names if name)

    def read_bytes(self) -> bytes:
        return self._send_request("cat_file")

    def write_bytes(self, data: bytes) -> int:
        self._send_request("pipe_file", data)
        return len(data)

    def unlink(self, missing_ok: bool = False) -> None:
        """Ignores `missing_ok`: a retry finds no object if only the first response was lost."""
        try:
            self._send_request("rm_file")
        except FileNotFoundError:
            return

    def _get_entry_type(self) -> str | None:
        try:
            return self._send_request("info")["type"]
        except FileNotFoundError:
            return None

    def _send_request(self, method_name: str, *arguments: Any) -> Any:
        try:
            return _call_with_retries(lambda: getattr(_get_filesystem(), method_name)(str(self), *arguments))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such bucket or object", str(self)) from None
        except MemoryError:
            raise
        except Exception as error:  # gcsfs, aiohttp and google-auth share no narrower base class.
            cause = error.cause if isinstance(error, exceptions.RetryError) else error
            description = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
            raise OSError(errno.EIO, f"{description} (after retries)", str(self)) from error


@functools.cache
def _get_filesystem() -> Any:
    # Cached listings would hide what other machines write.
    return fsspec.filesystem("gcs", use_listings_cache=False, finalize_on_close=True)


def _call_with_retries[T](request: Callable[[], T]) -> T:
    """gcsfs itself stops retrying after about 35 s, and does not retry a 403, a timeout or a bare reset."""
    start_time = time.monotonic()

    def is_retriable(error: Exception) -> bool:
        if isinstance(error, FileNotFoundError | MemoryError):
            return False
        is_transient = gcsfs.retry.is_retriable(error) or isinstance(error, ConnectionError | TimeoutError)
        return is_transient or time.monotonic() - start_time < CLIENT_ERROR_TIMEOUT_SECONDS

    policy = retry.Retry(
        is_retriable, INITIAL_BACKOFF_SECONDS, maximum=4, timeout=TRANSIENT_ERROR_TIMEOUT_SECONDS
    )
    return policy(request)()
