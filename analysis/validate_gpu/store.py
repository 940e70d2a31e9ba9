"""The output directory: a few small files, each replaced atomically."""

import io
import threading
import zipfile
from pathlib import Path
from typing import Any

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.workdir import layout

_RUN_FILES = (layout.CONFIG_FILE, layout.SUMMARY_FILE, layout.OUTCOMES_FILE)


class OutputStore:
    def __init__(self, output_directory: Path, conditions: dict[str, Any]) -> None:
        """Open `output_directory`, unless its steps ran under other `conditions`."""
        self.benchmark_path = output_directory / "benchmark.csv"
        self.log_path = output_directory / "failures.log"
        self._steps_path = epath.Path(output_directory, "steps.json")
        self._archive_path = epath.Path(output_directory, "workdir.zip")
        self._conditions, self._lock = conditions, threading.Lock()
        stored = files.read_json(self._steps_path) if self._steps_path.exists() else {}
        for key, value in stored.get("conditions", {}).items():
            if conditions.get(key) != value:
                raise UserError(
                    f"{output_directory} holds steps for which {key} was {value!r:.200}, and it is now "
                    f"{conditions.get(key)!r:.200}. Give another --out."
                )
        self.steps: dict[str, dict[str, Any]] = stored.get("steps", {})
        output_directory.mkdir(parents=True, exist_ok=True)

    def save_step(self, name: str, result: dict[str, Any]) -> None:
        with self._lock:
            self.steps[name] = result
            files.write_json(self._steps_path, {"conditions": self._conditions, "steps": self.steps})

    def get_archived_runs(self) -> set[str]:
        return {
            Path(name).parent.name for name in self._read_archive() if name.endswith(layout.OUTCOMES_FILE)
        }

    def archive_runs(self, workdir: Path) -> None:
        """Add the finished runs of `workdir`, without weights or checkpoints."""
        with self._lock:
            members = self._read_archive()
            for outcomes_path in workdir.glob(f"{layout.RUNS_DIRECTORY}/*/{layout.OUTCOMES_FILE}"):
                for path in [
                    workdir / layout.MARKER_FILE,
                    *(outcomes_path.parent / name for name in _RUN_FILES),
                ]:
                    members[path.relative_to(workdir).as_posix()] = path.read_bytes()
            content = io.BytesIO()
            with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, data in sorted(members.items()):
                    archive.writestr(name, data)
            files.write_bytes(self._archive_path, content.getvalue())

    def _read_archive(self) -> dict[str, bytes]:
        if not self._archive_path.exists():
            return {}
        with zipfile.ZipFile(io.BytesIO(self._archive_path.read_bytes())) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
