"""The examples that a config describes: loaded for its runs, or exported."""

import functools

from etils import epath

from ltd_jax.config.parsing import StudyConfig, validate_data_settings
from ltd_jax.config.schema import DataSettings, RunSettings
from ltd_jax.data.export import write_jsonl
from ltd_jax.data.grid_cells import GridSpec
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.study.selection import resolve_components
from ltd_jax.tasks import splits
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.user_tasks import get_task


@functools.lru_cache(maxsize=16)
def load_splits(task: Task, settings: DataSettings, tfds_dir: str | None) -> splits.Splits:
    """Read the splits from `tfds_dir` if it is given, and otherwise generate them."""
    if not tfds_dir:
        return splits.generate_splits(task, settings)
    from ltd_jax.data import tfds

    return tfds.load_splits(task, settings, tfds_dir)


def get_data_settings(config: StudyConfig) -> DataSettings:
    """For a command that trains nothing. Raises a UserError if they are swept or inconsistent."""
    for key in config.sweep_axes:
        if key.startswith("data."):
            raise UserError(
                f"{key} is a list, but this command takes one set of data settings. Give one value."
            )
    settings = DataSettings.from_flat_dict(config.run_values)
    validate_data_settings(RunSettings(data=settings))
    return settings


def export_datasets(
    config: StudyConfig, out: epath.PathLike, file_format: str, grid: GridSpec | None
) -> list[epath.Path]:
    """See `api.export_data`."""
    output_directory = files.resolve_path(out)
    settings = get_data_settings(config)
    tasks = resolve_components(config.tasks, "task", get_task)
    if file_format == "jsonl":
        return write_jsonl(tasks, settings, output_directory, grid)
    if grid:
        raise UserError("A grid is exported only as JSON Lines, which ltd-jax score reads. Omit --format.")
    from ltd_jax.data import tfds

    return [tfds.prepare_dataset(task, settings, output_directory) for task in tasks]
