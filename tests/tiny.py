"""The `tiny` config, which trains for 20 steps, and helpers to run studies and compare their workdirs."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ltd_jax
from ltd_jax.workdir import layout

CONFIG_FLAG = f"--config={__file__}"
FORMAT_1_WORKDIR = Path(__file__).parent / "workdirs/format1"


class Output(NamedTuple):
    """A command's stdout and stderr, with the field names of `capsys.readouterr()`."""

    out: str
    err: str


def get_config():
    config = ltd_jax.default_config()
    config.task, config.model.name, config.tuned = "base", "lstm", "none"
    config.model.width, config.model.layers = 16, 1
    config.data.update(train_size=400, validation_size=40, test_size=80, alphabet_size=4)
    config.data.update(max_padding=3, max_gap=3, test_gap=5, max_length=3, test_length=5)
    config.train.update(steps=20, batch_size=16, buckets=2, validations=4, learning_rate=0.02)
    return config


def load_flat_params(workdir):
    """Map each run's name to its saved parameters, as one vector."""
    return {
        path.parent.name: np.concatenate([array.ravel() for array in np.load(path).values()])
        for path in sorted(Path(workdir).glob("runs/*/weights.npz"))
    }


def read_results(workdir):
    """Return the bytes of every result in `workdir`, for a bitwise comparison. Timings are not results."""
    workdir = Path(workdir)
    results = {f"{name}/weights": array.tobytes() for name, array in load_flat_params(workdir).items()}
    for pattern in ("*.csv", "tuned.json", "runs/*/*.gz", "runs/*/*.json"):
        paths = [path for path in workdir.glob(pattern) if path.name != layout.RESOURCES_FILE]
        results |= {str(path.relative_to(workdir)): path.read_bytes() for path in paths}
    assert "results.csv" in results
    return results


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_summary(workdir, run_name="base-lstm-seed0"):
    return json.loads(Path(workdir, "runs", run_name, "summary.json").read_text())


def assert_params_close(workdir, other_workdir):
    """Assert that each run of `workdir` has the same parameters in `other_workdir`, up to rounding."""
    params, other_params = load_flat_params(workdir), load_flat_params(other_workdir)
    assert params and params.keys() <= other_params.keys()
    for run_name in params:
        # Twenty Adam steps amplify rounding errors to about this tolerance.
        np.testing.assert_allclose(params[run_name], other_params[run_name], atol=1e-4)


def start_cli(*flags, page=False, prelude="", **popen_options):
    """Start `ltd-jax` on the tiny config in a subprocess, which first executes the Python code `prelude`.

    The HTML report is skipped unless `page` is true.
    """
    disable_page = "import ltd_jax.report.page as page; page.write_report = lambda *_: ''; "
    code = f"{prelude}\n{'' if page else disable_page}from ltd_jax import cli; cli.main()"
    arguments = [sys.executable, "-c", code, CONFIG_FLAG, *map(str, flags)]
    return subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
    )


def wait_for_exit(process, status=0):
    """Assert that `process` exits with `status` and without a traceback, and return its output."""
    try:
        output = Output(*process.communicate(timeout=240))
    finally:
        process.kill()
    assert process.returncode == status, output.err
    assert "Traceback" not in output.err
    return output


def wait_until(condition):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def wait_for_paths(directory, pattern, process):
    """Return the paths that match `pattern` once there are any. Fails if `process` exits first."""

    def find_paths():
        assert process.poll() is None, process.communicate()[1]
        return list(Path(directory).glob(pattern))

    return wait_until(find_paths)


def get_checkpoint_steps(run_directory):
    paths = Path(run_directory, "checkpoints").glob("step-*")
    return sorted(int(path.stem.removeprefix("step-")) for path in paths)


def remove_newest_checkpoint(run_directory):
    Path(run_directory, f"checkpoints/step-{get_checkpoint_steps(run_directory)[-1]}.zip").unlink()
