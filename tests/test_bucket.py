"""Workdirs on gs://, through the real gcsfs client and a local server that injects faults."""

import asyncio
import itertools
import os
import random
import signal
import socket
import threading
import time
import types
from pathlib import Path

import fsspec.config
import gcsfs.retry
import numpy as np
import pytest
import tiny
from bucket_server import FAULTS, BucketServer

from ltd_jax.errors import UserError
from ltd_jax.runtime import bucket, files
from ltd_jax.training import checkpointing
from ltd_jax.workdir import lock

RUN_DIRECTORY = "w/runs/base-lstm-seed0"


@pytest.fixture
def server(monkeypatch):
    """A bucket, with short backoffs. conftest.py makes gcsfs anonymous and disables its cloud detection."""
    assert fsspec.config.conf["gcs"]["token"] == "anon"
    resolve_address = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve_address(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    monkeypatch.setattr(bucket, "INITIAL_BACKOFF_SECONDS", 0.002)
    with BucketServer() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(bucket, "TRANSIENT_ERROR_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(bucket, "CLIENT_ERROR_TIMEOUT_SECONDS", 0.05)


def test_study_on_faulty_bucket_equals_local_study(command, server):
    flags, rng = [tiny.CONFIG_FLAG, "--config.seeds=2", "--config.train.checkpoint_every=5"], random.Random(0)
    server.choose_fault = lambda *_: rng.choice(FAULTS) if rng.random() < 0.25 else None
    command(*flags, "--workdir=local")
    command(*flags, "--workdir=gs://bucket/w")
    del server.objects[f"{RUN_DIRECTORY}/outcomes.csv.gz"], server.objects["w/results.csv"]
    resumed = command(*flags, "--workdir=gs://bucket/w")
    assert "damaged" not in resumed.err and "tokens/s" not in resumed.err
    local_completion = command("complete", "local/runs/base-lstm-seed0", "1a12")
    assert command("complete", f"gs://bucket/{RUN_DIRECTORY}", "1a12") == local_completion
    server.download_objects(".")
    assert tiny.read_results("w") == tiny.read_results("local")
    assert sorted(os.listdir(f"{RUN_DIRECTORY}/checkpoints")) == ["step-15.zip", "step-20.zip"]
    assert not list(Path("w").glob(".lock-*"))
    print("Injected faults:", dict(server.fault_counts))
    assert set(server.fault_counts) == set(FAULTS)


def test_failed_read_reports_cause_and_changes_no_object(command, server, short_timeouts):
    flags = [tiny.CONFIG_FLAG, "--workdir=gs://bucket/w", "--config.train.checkpoint_every=5"]
    command(*flags)
    del server.objects[f"{RUN_DIRECTORY}/outcomes.csv.gz"]
    expected_objects = server.objects.copy()
    causes = {403: "Forbidden", 429: "429", 503: "503", "reset": "disconnected", "truncated": "payload"}
    for (fault, cause), failing_operation in itertools.product(causes.items(), ["download", "list"]):

        def choose_fault(operation, name, fault=fault, failing_operation=failing_operation):
            return fault if operation == failing_operation and "checkpoints" in name else None

        server.choose_fault = choose_fault
        error = command(*flags, status=1).err
        assert cause in error.splitlines()[-1] and "damaged" not in error
        assert server.objects == expected_objects


def test_failed_query_raises_instead_of_reporting_missing_path(server, short_timeouts):
    server.choose_fault = lambda *_: 403
    path = files.resolve_path("gs://bucket/w")
    for query in (path.exists, path.is_dir, lambda: files.list_children(path)):
        with pytest.raises(OSError, match="Forbidden"):
            query()


def test_path_reports_size_and_listing_omits_directory_placeholder(server):
    server.objects |= {"w/": b"", "w/a": b"123", "w/b/c": b"", "work": b""}
    directory = files.resolve_path("gs://bucket/w")
    assert {path.name: path.is_dir() for path in files.list_children(directory)} == {"a": False, "b": True}
    assert (directory / "a").stat().length == 3
    assert files.list_children(directory / "a") == []


def test_format_1_checkpoint_is_restored_or_quarantined_if_corrupt(server):
    source = tiny.FORMAT_1_WORKDIR / "workdir/runs/rev-lstm-seed0/checkpoints"
    server.upload_directory(source, "checkpoints")
    directory = files.resolve_path("gs://bucket/checkpoints")
    expected = checkpointing.restore_checkpoint(files.resolve_path(source))
    np.testing.assert_array_equal(
        checkpointing.restore_checkpoint(directory).state.flat_params, expected.state.flat_params
    )
    del server.objects["checkpoints/step-100/manifest.ocdbt"]
    assert checkpointing.restore_checkpoint(directory, quarantine_corrupt=True) is None
    [name] = server.objects
    assert name.startswith("checkpoints/damaged-step-100-")


def test_group_saves_on_sigterm_with_one_concurrent_upload_per_run(command, server):
    """On a slow bucket, saving a group then takes one round trip instead of one per run."""
    group_size, signal_sent = 9, threading.Event()
    upload_barrier = threading.Barrier(group_size, timeout=60)

    def intercept_request(operation, name):
        if operation == "upload" and "tensorboard" in name and not signal_sent.is_set():
            signal_sent.set()
            os.kill(os.getpid(), signal.SIGTERM)
        if operation == "upload" and "checkpoints" in name:
            upload_barrier.wait()  # Breaks unless a whole group's uploads are in flight together.

    server.choose_fault = intercept_request
    # Each of the two devices takes one group.
    flags = [f"--config.seeds={2 * group_size}", f"--config.train.group_size={group_size}"]
    flags += ["--config.train.buckets=1", "--config.train.steps=2000", "--config.train.validations=100"]
    error = command(tiny.CONFIG_FLAG, *flags, "--workdir=gs://bucket/w", status=75).err
    assert not upload_barrier.broken
    uploads = [name for operation, name in server.requests if operation == "upload" and "checkpoints" in name]
    assert len(uploads) == len({name.split("/")[2] for name in uploads}) in (group_size, 2 * group_size)
    for checkpoint_name in uploads:
        requests = server.requests[server.requests.index(("upload", checkpoint_name)) :]
        directory = checkpoint_name.rpartition("/")[0]
        operations = [operation for operation, name in requests if name.startswith(directory)]
        assert len(operations) <= 2, operations  # The upload, and a listing for pruning.
    assert "and 6 more at step" in error or "and 15 more at step" in error
    assert "Not saved" not in error


def test_heartbeat_recovers_from_outage_and_lost_lock_blocks_writes(server, short_timeouts, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr(lock, "HEARTBEAT_TIMEOUT_SECONDS", 0.2)
    workdir = files.resolve_path("gs://bucket/w")
    with lock.acquire_lock(workdir) as workdir_lock:
        lock_name = f"w/{workdir_lock.path.name}"
        server.choose_fault = lambda _, name: 503 if ".lock-" in name else None
        time.sleep(0.3)
        with pytest.raises(OSError, match="503"):
            files.write_bytes(workdir / "result", b"")
        stale_heartbeat, server.choose_fault = server.objects[lock_name], lambda *_: None
        tiny.wait_until(lambda: server.objects[lock_name] != stale_heartbeat)
        files.write_bytes(workdir / "result", b"first")

        # Another command acquires the lock during a heartbeat's retries, which then recreate our lock file.
        server.choose_fault = lambda operation, _: 503 if operation == "upload" else None
        time.sleep(0.3)
        server.objects[f"w/.lock-{'0' * 32}"], server.choose_fault = b"{}", lambda *_: None
        with pytest.raises(UserError, match="Another command took"):
            files.write_bytes(workdir / "result", b"second")
    assert server.objects["w/result"] == b"first" and lock_name not in server.objects


def test_training_from_tfds_on_bucket_equals_generated_data(command, server):
    directory = command("data", tiny.CONFIG_FLAG, "--out=gs://bucket/strings", "--format=tfds").out.strip()
    assert server.requests[-1] == ("upload", f"{directory.removeprefix('gs://bucket/')}/dataset_info.json")
    command(tiny.CONFIG_FLAG, "--workdir=tfds", "--config.data.tfds_dir=gs://bucket/strings")
    command(tiny.CONFIG_FLAG, "--workdir=generated")
    assert tiny.read_results("tfds") == tiny.read_results("generated")
