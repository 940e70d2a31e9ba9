"""The stored formats of `ltd-jax data`, which other tools and earlier exports depend on."""

import hashlib
from pathlib import Path

import tiny
from etils import epath

from ltd_jax.config.schema import DataSettings
from ltd_jax.tasks.registry import TASKS


def test_jsonl_export_is_reproducible(command):
    command("data", tiny.CONFIG_FLAG, "--out=data", "--config.task=base,dyck")
    digests = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in Path("data").iterdir()
    }
    assert digests == {
        "data.json": "e6523906d0512112",
        "train.jsonl": "e13b67f6d8799043",
        "validation.jsonl": "1546eb45b7d7a77a",
        "test.jsonl": "ab67b1f3b9d50f1a",
    }


def test_export_does_not_overwrite_different_export(command):
    command("data", tiny.CONFIG_FLAG, "--out=data")
    files_before = tiny.read_all_files("data")
    command("data", tiny.CONFIG_FLAG, "--out=data")
    error = command("data", tiny.CONFIG_FLAG, "--out=data", "--config.data.seed=1", status=2).err
    assert "Use another --out" in error
    assert tiny.read_all_files("data") == files_before


def test_tfds_dataset_name_is_stable(tmp_path):
    """`data.tfds_dir` finds a dataset by this name, which hashes the stored settings in their order."""
    from ltd_jax.data import tfds  # Slow to import.

    builder = tfds.LtdStrings(TASKS["base"], DataSettings(), epath.Path(tmp_path))
    assert builder.info.full_name == "ltd_strings/base-c9f3b440bfdc/1.0.0"
