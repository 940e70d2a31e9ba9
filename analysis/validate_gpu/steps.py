"""The steps that use the device. Each runs in a process of its own."""

import collections
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

import ltd_jax
from analysis.benchmark import timing
from ltd_jax.config.parsing import parse_config
from ltd_jax.data.batches import BatchSampler
from ltd_jax.data.pipeline import load_chunk
from ltd_jax.ops.hopper import verification
from ltd_jax.runtime import devices
from ltd_jax.study import planning, scheduler
from ltd_jax.study.run_spec import RunSpec
from ltd_jax.training import compilation, optimizer, soap
from ltd_jax.training.train_step import Hyperparameters

_PROFILED_STEP_COUNT = 2 * soap.REFRESH_INTERVAL
_PROFILED_KERNEL_COUNT = 40


def plan_runs(config: ConfigDict) -> list[RunSpec]:
    with tempfile.TemporaryDirectory() as workdir:
        return planning.plan_runs(parse_config(config), epath.Path(workdir))


def check_kernels(config: ConfigDict, bucket_index: int) -> dict[str, Any]:
    """Tracing a model verifies each fused kernel that it selects, and caches the verdicts."""
    devices.configure_jax()
    static_config = plan_runs(config)[0].get_static_config(jax.local_devices()[0])
    model, dtype = static_config.model, jnp.dtype(static_config.dtype)
    tokens = np.zeros((static_config.batch_size, static_config.bucket_seq_lens[bucket_index] - 1), np.uint8)
    jax.eval_shape(
        lambda flat_params: model.compute_logits(model.unflatten_params(flat_params), tokens, dtype),
        jax.ShapeDtypeStruct((model.flat_size,), jnp.float32),
    )
    verdicts = {f"{kernel} ({size})": cause for (kernel, size), cause in verification.verdicts.items()}
    errors = [f"{name} {cause}" for name, cause in verdicts.items() if cause]
    return {"verified": [name for name, cause in verdicts.items() if not cause], "error": "; ".join(errors)}


def profile_step(config: ConfigDict) -> dict[str, Any]:
    """Time each kernel in the first group of a column. This also compiles that group for Table 1."""
    devices.configure_jax()
    device, start_time = jax.local_devices()[0], time.monotonic()
    runs = scheduler.create_groups(dict.fromkeys(plan_runs(config), 1), device, 1, False)[0].runs
    static_config, train = runs[0].get_static_config(device), runs[0].settings.train
    train_step = compilation.get_compiled_train_step(static_config, len(runs), [device])
    train_step.compile()
    model, seq_lens = static_config.model, static_config.bucket_seq_lens
    run_state = optimizer.create_train_state(train.optimizer, model, model.init_flat_params(0))
    state = train_step.put_state([run_state] * len(runs))
    run_hyperparameters = Hyperparameters(train.learning_rate, 0, 0, 1, train.steps, train.batch_size, 0)
    hyperparameters = Hyperparameters.stack([run_hyperparameters] * len(runs))
    step_count = min(_PROFILED_STEP_COUNT, train_step.max_chunk_steps)
    chunk = load_chunk(
        [BatchSampler(run.data.train, seq_lens, train.batch_size, 0) for run in runs], 0, step_count
    )

    def measure_step_milliseconds() -> float:
        nonlocal state
        chunk_start_time = time.perf_counter()
        state, _ = jax.block_until_ready(train_step.dispatch_chunk(state, hyperparameters, chunk))
        return 1000 * (time.perf_counter() - chunk_start_time) / step_count

    measure_step_milliseconds()
    setup_seconds = time.monotonic() - start_time - timing.wait_for_exclusive_access()
    step_milliseconds = measure_step_milliseconds()
    with tempfile.TemporaryDirectory() as trace_directory:
        with jax.profiler.trace(trace_directory):
            measure_step_milliseconds()
        kernels = _sum_kernel_times(next(Path(trace_directory).rglob("*.xplane.pb")), step_count)
    return {
        "run_count": len(runs),
        "settings": runs[0].settings.to_flat_dict(),
        "setup_seconds": setup_seconds,
        "step_milliseconds": step_milliseconds,
        "busy_milliseconds": sum(kernel["milliseconds"] for kernel in kernels),
        "kernels": kernels[:_PROFILED_KERNEL_COUNT],
    }


def _sum_kernel_times(trace_path: Path, step_count: int) -> list[dict[str, Any]]:
    """Milliseconds and calls per step for each kernel, slowest first. On a CPU a loop includes its body."""
    durations = collections.defaultdict(list)
    for plane in jax.profiler.ProfileData.from_file(str(trace_path)).planes:
        for line in plane.lines:
            is_gpu_stream = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
            for event in line.events:
                if is_gpu_stream or (jax.default_backend() == "cpu" and "hlo_op" in dict(event.stats)):
                    durations[event.name[:120]].append(event.duration_ns / 1e6)
    if not durations:
        raise RuntimeError("The profiler recorded no kernel.")
    ordered = sorted(durations.items(), key=lambda item: -sum(item[1]))
    return [
        {"name": name, "milliseconds": sum(times) / step_count, "calls": len(times) / step_count}
        for name, times in ordered
    ]


def train_column(config: ConfigDict, workdir: Path, deadline: float) -> dict[str, Any]:
    """Train one model and seed on every task, until `deadline` on the clock of `time.time`."""
    config.train.minutes = max(deadline - time.time(), 1) / 60
    return {"finished_run_count": len(ltd_jax.run(config, workdir).records)}
