"""Test environment: two CPU devices, no implicit rank promotion, and a shared compilation cache."""

import logging
import os
import shutil
import signal
import tempfile
from types import SimpleNamespace

import pytest

os.environ["JAX_PLATFORMS"] = os.environ.get("LTD_JAX_TEST_PLATFORM", "cpu")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# By default, gcsfs queries the cloud metadata server for credentials and telemetry.
os.environ |= {"FSSPEC_GCS": '{"token": "anon"}', "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
# The Pallas interpreter occupies one XLA pool thread per block of a cluster, and deadlocks with two threads.
os.environ.setdefault("PJRT_NPROC", "16")
# Compilation dominates the run time of the tests.
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# A shell's background job ignores SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")

from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    # xdist workers and subprocesses inherit the cache directory.
    if not hasattr(config, "workerinput"):
        os.environ["XDG_CACHE_HOME"] = cache_directory = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(cache_directory, ignore_errors=True))


@pytest.fixture
def no_page(monkeypatch):
    """Skip the HTML report, which is slower than a tiny study and is tested separately."""
    monkeypatch.setattr("ltd_jax.report.page.write_report", lambda records, directory, baseline: directory)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch, no_page):
    """A function that runs `ltd-jax` in this process, in `tmp_path`, and asserts its exit `status`."""
    import tiny

    from ltd_jax.cli import commands

    monkeypatch.chdir(tmp_path)
    logging.getLogger("ltd_jax").setLevel(logging.INFO)

    def run_command(*arguments, status=0):
        capsys.readouterr()
        actual_status = commands.run_command(list(map(str, arguments)))
        output = tiny.Output(*capsys.readouterr())
        assert actual_status == status, output.err
        return output

    return run_command


@pytest.fixture
def implicit_rank_promotion():
    """Restore JAX's default broadcasting, which user code may rely on."""
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def step_clock(monkeypatch):
    """Drive time limits by a fake clock that advances one minute per dispatched training step.

    Returns a function that gives the number of steps dispatched so far.
    """
    from ltd_jax.study import runner
    from ltd_jax.training.compilation import CompiledTrainStep

    chunk_step_counts, dispatch_chunk = [], CompiledTrainStep.dispatch_chunk

    def record_and_dispatch(self, state, hyperparameters, chunk):
        chunk_step_counts.append(len(chunk.tokens))
        return dispatch_chunk(self, state, hyperparameters, chunk)

    monkeypatch.setattr(CompiledTrainStep, "dispatch_chunk", record_and_dispatch)
    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: 60.0 * sum(chunk_step_counts)))
    return lambda: sum(chunk_step_counts)
