"""Packaging: the built wheel, its dependencies, the lock file, bootstrap.py and the published results."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from etils import epath
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from ltd_jax.config import parsing
from ltd_jax.workdir import records

PROJECT_DIRECTORY = Path(__file__).parents[1]
PYTHON_VERSION = (PROJECT_DIRECTORY / ".python-version").read_text().strip()


def test_wheel_runs_builtin_config_without_checkout(tmp_path):
    (wheel_path,) = WheelBuilder(str(PROJECT_DIRECTORY)).build(directory=str(tmp_path), versions=["standard"])
    site_directory = tmp_path / "site"
    zipfile.ZipFile(wheel_path).extractall(site_directory)
    assert [path.name.partition("-")[0] for path in site_directory.iterdir()] == ["ltd_jax"] * 2
    assert (site_directory / "ltd_jax/py.typed").exists()

    overrides = ["--config.task=base", "--config.train.steps=4", "--config.data.test_size=40"]
    source = (
        "from ltd_jax import cli; from ltd_jax.config import loading; "
        "print(loading.get_builtin_config_directory()); cli.main()"
    )
    command = [sys.executable, "-c", source, "--config=quick:lstm", *overrides, "--workdir=workdir"]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(site_directory / "ltd_jax/configs"))
    assert (tmp_path / "workdir/report/index.html").exists()


def test_default_install_excludes_other_frameworks():
    visited, pending_requirements = set(), [Requirement("ltd-jax")]
    while pending_requirements:
        requirement = pending_requirements.pop()
        for extra in {"", *requirement.extras}:
            if (requirement.name.lower(), extra) not in visited:
                visited.add((requirement.name.lower(), extra))
                pending_requirements += [
                    dependency
                    for dependency in map(Requirement, importlib.metadata.requires(requirement.name) or [])
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra})
                ]
    names = {name for name, _ in visited}
    assert "jaxlib" in names and not names & {"tensorflow", "torch", "ray"}


def test_lock_file_references_only_pypi():
    lock_text = (PROJECT_DIRECTORY / "uv.lock").read_text()
    assert set(re.findall(r'registry = "([^"]*)"', lock_text)) == {"https://pypi.org/simple"}
    assert set(re.findall(r'url = "(\w+://[^/"]*)', lock_text)) == {"https://files.pythonhosted.org"}


@pytest.mark.parametrize(
    ("venv_version", "extras", "expected_subcommands"),
    [
        (f"{PYTHON_VERSION}.1", "gcs", ["sync"]),
        ("3.11.7", "gcs", ["venv", "sync"]),
        (f"{PYTHON_VERSION}.1", "tpu", ["sync", "export", "pip"]),
    ],
)
def test_bootstrap_installs_locked_versions_without_removing_anything(
    tmp_path, venv_version, extras, expected_subcommands
):
    for name in ("bootstrap.py", ".python-version"):
        shutil.copy(PROJECT_DIRECTORY / name, tmp_path)
    for path in (tmp_path / ".uv/bin/uv", tmp_path / ".venv/bin/python"):
        path.parent.mkdir(parents=True)
        # Prints its arguments, and reports an outdated environment to `uv sync --check`.
        path.write_text('#!/bin/sh\necho "$@"\ncase "$*" in *--check*) exit 1 ;; esac\n')
        path.chmod(0o755)
    (tmp_path / ".venv/pyvenv.cfg").write_text(f"version_info = {venv_version}\n")

    command = [sys.executable, tmp_path / "bootstrap.py", f"--extras={extras}", "run", "--config=quick"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "-m ltd_jax.main --config=quick\n"
    uv_calls = {line.split()[0]: line.split() for line in result.stderr.splitlines() if "--quiet" in line}
    assert list(uv_calls) == expected_subcommands
    assert {"--locked", "--inexact", f"--extra={extras}"} <= set(uv_calls["sync"])
    assert "venv" not in uv_calls or "--allow-existing" in uv_calls["venv"]
    assert "pip" not in uv_calls or {"--no-config", "jax[tpu]"} <= set(uv_calls["pip"])


@pytest.mark.parametrize(
    "workdir", sorted(PROJECT_DIRECTORY.glob("analysis/results/*")), ids=lambda path: path.name
)
def test_published_results_are_readable(workdir):
    runs = records.read_runs(epath.Path(workdir))
    assert runs and len(runs) == len(list(workdir.glob("runs/*")))
    for run in runs:
        parsing.validate_data_settings(run.settings)
        assert len(run.outcomes) == run.settings.data.test_size
