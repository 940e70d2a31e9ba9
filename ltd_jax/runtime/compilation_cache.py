"""JAX's persistent compilation cache, kept in the user's cache directory."""

import contextlib
import importlib
import os
import sys
import zlib
from pathlib import Path

import jax

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def enable_cache() -> None:
    """Use our cache directory, unless the user has chosen one."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ltd-jax"
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # An absent or read-only cache only costs compilation time.
    with contextlib.suppress(OSError):
        remove_truncated_entries(directory)


def remove_truncated_entries(directory: Path) -> None:
    """A kill can leave part of an entry, which JAX warns of on every use and never replaces.

    Only the entries that changed since the previous call are read.
    """
    # Each Python version has its own decompressors.
    stamp = directory / f".checked-{sys.version_info.major}.{sys.version_info.minor}"
    checked_ns = stamp.stat().st_mtime_ns if stamp.exists() else 0
    next_stamp = stamp.with_name(f"{stamp.name}-next")
    next_stamp.touch()
    for path in directory.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # Another process removed it.
            if path.stat().st_ctime_ns >= checked_ns and _is_truncated(path.read_bytes()):
                path.unlink()
    next_stamp.replace(stamp)


def _is_truncated(content: bytes) -> bool:
    decompress = zlib.decompress
    if content.startswith(_ZSTD_MAGIC):
        try:
            module = importlib.import_module(
                "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
            )
        except ImportError:
            return False  # Another environment wrote it.
        decompress = module.decompress
    try:
        decompress(content)
    except Exception:  # Each decompressor has its own type of error.
        return True
    return False
