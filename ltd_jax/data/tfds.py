"""Writes and reads a task's splits as a TensorFlow Datasets (TFDS) dataset, without TensorFlow."""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from ltd_jax.config.schema import DataSettings
from ltd_jax.data import export
from ltd_jax.errors import UserError
from ltd_jax.runtime import files
from ltd_jax.tasks import splits
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.registry import Task

try:
    import tensorflow_datasets as tfds
except ImportError:
    raise UserError(
        "TFDS requires the package tensorflow-datasets. Install ltd-jax with its tfds extra."
    ) from None

_FEATURE_DTYPES = {
    "id": np.str_,
    "task": np.str_,
    "prompt": np.str_,
    "completion": np.str_,
    "padding": np.int32,
    "length": np.int32,
    "gap": np.int32,
    "region": np.str_,
}
_INFO_FILE = "dataset_info.json"  # Written last, because TFDS treats a dataset that has it as complete.


class LtdStrings(tfds.core.GeneratorBasedBuilder):
    """The builder for strings of the form `padding 1 target 1 gap 2 answer 2`."""

    name = "ltd_strings"
    VERSION = tfds.core.Version("1.0.0")  # Increment it if the generated examples ever change.

    def __init__(self, task: Task, settings: DataSettings, data_dir: epath.Path) -> None:
        self._task, self._settings = task, settings
        # TFDS reuses any data under a config's name, so the name hashes everything that determines the data.
        description = str(settings.to_dict())
        checksum = "" if task.is_built_in else splits.generate_splits(task, settings).checksum
        digest = hashlib.sha256((description + checksum).encode()).hexdigest()[:12]
        config_name = files.sanitize_filename(f"{task.name}-{digest}")
        config = tfds.core.BuilderConfig(name=config_name, description=description)
        super().__init__(config=config, data_dir=data_dir, file_format="array_record")

    def _info(self) -> Any:
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(_FEATURE_DTYPES), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        examples_by_split = splits.generate_splits(self._task, self._settings).to_dict()
        return {name: self._generate_examples(name, examples) for name, examples in examples_by_split.items()}

    def _generate_examples(self, split_name: str, examples: Examples) -> Iterator[tuple[int, dict[str, Any]]]:
        yield from enumerate(export.iterate_records(self._task.name, split_name, examples, self._settings))


def prepare_dataset(task: Task, settings: DataSettings, output_directory: epath.Path) -> epath.Path:
    """Write the dataset under `output_directory`, unless it exists. Returns the dataset's directory."""
    # Build locally: a bucket has no rename, and two processes that prepare in one directory collide.
    with files.create_temporary_directory() as temporary_directory:
        builder = LtdStrings(task, settings, temporary_directory)
        dataset_directory = output_directory / builder.info.full_name
        if not (dataset_directory / _INFO_FILE).exists():
            with contextlib.redirect_stdout(sys.stderr):
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
                )
            contents = files.read_tree(builder.data_path)
            info_content = contents.pop(_INFO_FILE)
            files.write_tree(dataset_directory, contents)
            files.write_bytes(dataset_directory / _INFO_FILE, info_content)
    return dataset_directory


def load_splits(task: Task, settings: DataSettings, data_dir: str) -> splits.Splits:
    """Read the splits that `prepare_dataset` wrote under `data_dir`, a local path or a bucket.

    Raises:
        UserError: `data_dir` has no dataset for `task` and `settings`.
    """
    root_directory = files.resolve_path(data_dir)
    with files.create_temporary_directory() as temporary_directory:
        full_name = LtdStrings(task, settings, temporary_directory).info.full_name
        if not (root_directory / full_name / _INFO_FILE).exists():
            raise UserError(
                f"{data_dir} has no TFDS dataset of the task {task.name} with these data settings. "
                f"Write it with ltd-jax data --format=tfds --out={data_dir} and the same config."
            )
        if not files.is_local(root_directory):
            files.write_tree(temporary_directory / full_name, files.read_tree(root_directory / full_name))
            root_directory = temporary_directory
        builder = LtdStrings(task, settings, root_directory)
        return splits.Splits(*(_read_split(builder, name) for name in splits.SPLIT_NAMES))


def _read_split(builder: LtdStrings, split_name: str) -> Examples:
    source = builder.as_data_source(split_name)
    records = source.__getitems__(list(range(len(source))))
    return Examples.from_texts(
        [record["prompt"].decode() for record in records],
        [record["completion"].decode() for record in records],
    )
