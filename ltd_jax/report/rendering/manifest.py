"""Writes a report's files. A manifest lists them, so that the next report deletes only those."""

import hashlib
import json

from etils import epath

from ltd_jax.runtime import files

MANIFEST_FILENAME = ".ltd-report.json"


def replace_report_files(directory: epath.Path, contents: dict[str, bytes]) -> None:
    """Write `contents` to `directory`, and delete the stale files of the previous report.

    Args:
        directory: The output directory. Stale files that the user has modified are kept.
        contents: Maps sanitized filenames to bytes. The files are written in this order.
    """
    previous_entries = _read_manifest(directory)
    current_entries = {(filename, _compute_digest(content)) for filename, content in contents.items()}
    # Files are listed before they are written, so that an interrupted write leaves none untracked.
    files.write_json(directory / MANIFEST_FILENAME, sorted(previous_entries | current_entries))
    for filename, content in contents.items():
        files.write_bytes(directory / filename, content)
    for filename in {filename for filename, _ in previous_entries} - contents.keys():
        path = directory / filename
        is_file = path.exists() and not path.is_dir()
        if is_file and (filename, _compute_digest(path.read_bytes())) in previous_entries:
            path.unlink()
    files.write_json(directory / MANIFEST_FILENAME, sorted(current_entries))


def _read_manifest(directory: epath.Path) -> set[tuple[str, str]]:
    """Return (filename, digest) pairs, ignoring a corrupt manifest and paths outside `directory`."""
    try:
        entries = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        return {
            (filename, str(digest))
            for filename, digest in entries
            if filename and filename == files.sanitize_filename(filename)
        }
    except (FileNotFoundError, ValueError, TypeError):
        return set()


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
