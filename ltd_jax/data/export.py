"""Exports a task's splits as JSON Lines, with a manifest of their settings and checksums."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from ltd_jax import limits
from ltd_jax.config.schema import DataSettings
from ltd_jax.data.grid_cells import GridSpec, iterate_cells
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.tasks import splits
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.registry import Task

MANIFEST_FILE = "data.json"
CONTROL_FIELD = "control_of"  # Only a grid's records have it.


def iterate_records(
    task_name: str, split_name: str, examples: Examples, settings: DataSettings
) -> Iterator[dict[str, Any]]:
    """Yield the exported record of each example.

    An id contains the task and the split, so that predictions for another file fail to match.
    """
    columns = (examples.padding, examples.length, examples.gap, splits.get_regions(examples, settings))
    rows = zip(examples.to_texts(), *(column.tolist() for column in columns), strict=True)
    for index, ((prompt, completion), padding, length, gap, region) in enumerate(rows):
        yield {
            "id": f"{task_name}-{split_name}-{index}",
            "task": task_name,
            "prompt": prompt,
            "completion": completion,
            "padding": padding,
            "length": length,
            "gap": gap,
            "region": region,
        }


def _iterate_grid_records(task: Task, settings: DataSettings, grid: GridSpec) -> Iterator[dict[str, Any]]:
    """An id names its cell. `CONTROL_FIELD` is empty or, in a control, the id of its example."""
    for cell in iterate_cells(task, settings, grid):
        cell_name = f"length{cell.length}-padding{cell.padding}-gap{cell.gap}"
        for record in iterate_records(task.name, cell_name, cell.examples, settings):
            yield record | {CONTROL_FIELD: ""}
        if cell.controls:
            for record in iterate_records(task.name, cell_name, cell.controls, settings):
                yield record | {"id": f"{record['id']}-control", CONTROL_FIELD: record["id"]}


def _encode_grid(tasks: Sequence[Task], settings: DataSettings, grid: GridSpec) -> bytes:
    """The content of a grid's test file, which must be small enough for `ltd-jax score`."""
    content = bytearray()
    for task in tasks:
        for record in _iterate_grid_records(task, settings, grid):
            content += _encode_record(record)
            limits.check_limit(
                "The grid's size in bytes",
                len(content),
                limits.MAX_FILE_BYTES,
                "Decrease --count or the axes.",
            )
    return bytes(content)


def _encode_record(record: dict[str, Any]) -> bytes:
    return f"{json.dumps(record)}\n".encode()


def write_jsonl(
    tasks: Sequence[Task], settings: DataSettings, output_directory: epath.Path, grid: GridSpec | None = None
) -> list[epath.Path]:
    """Write the manifest and one file per split, which holds all of `tasks`. Returns the splits' paths.

    With `grid`, its examples and their controls replace the test split.

    Raises:
        UserError: `grid` is invalid, or `output_directory` holds a different export.
    """
    grid_content = _encode_grid(tasks, settings, grid) if grid else b""
    splits_by_task = {task.name: splits.generate_splits(task, settings) for task in tasks}
    manifest: dict[str, Any] = {
        "settings": settings.to_dict(),
        "checksums": {
            task_name: {"data": task_splits.checksum, "test": splits.compute_checksum(task_splits.test)}
            for task_name, task_splits in splits_by_task.items()
        },
    }
    if grid:
        manifest["grid_checksum"] = hashlib.sha256(grid_content).hexdigest()[:16]
    manifest_path = output_directory / MANIFEST_FILE
    split_paths = {name: output_directory / f"{name}.jsonl" for name in splits.SPLIT_NAMES}
    if not (manifest_path.exists() and files.read_json(manifest_path) == manifest):
        for path in [*split_paths.values(), manifest_path]:
            if path.exists():
                raise UserError(
                    f"{path} exists, and was not exported with these settings. Use another --out."
                )

    files.write_json(manifest_path, manifest)
    for split_name, path in split_paths.items():
        lines = (
            _encode_record(record)
            for task_name, task_splits in splits_by_task.items()
            for record in iterate_records(task_name, split_name, task_splits.to_dict()[split_name], settings)
        )
        files.write_parts(path, [grid_content] if grid and split_name == "test" else lines)
    return list(split_paths.values())
