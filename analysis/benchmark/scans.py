"""Mamba's selective scan alone, forward and backward, in float32.

Imports are deferred, so that a worker loads only the framework that it measures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from analysis.benchmark.cases import BenchmarkCase
from analysis.benchmark.timing import LossFetcher, Timing, TimingSettings, time_job

_STATE_SIZE = 16
_EXPANSION_FACTOR = 2


def _make_inputs(case: BenchmarkCase) -> list[np.ndarray]:
    """Return x, delta, a, b and c in the layout of our scans, and the output's cotangent d_y."""
    rng, channel_count = np.random.default_rng(0), _EXPANSION_FACTOR * case.width
    x, d_y, b, c = (
        rng.normal(size=(case.batch_size, case.seq_len, size))
        for size in (channel_count, channel_count, _STATE_SIZE, _STATE_SIZE)
    )
    delta = 10 ** rng.uniform(-3, -1, x.shape)
    a = -np.outer(np.arange(1, _STATE_SIZE + 1), np.ones(channel_count))
    return [array.astype(np.float32) for array in (x, delta, a, b, c, d_y)]


def get_min_transferred_bytes(case: BenchmarkCase) -> int:
    """Return the memory traffic that any implementation of the scan needs for one step of `case`."""
    channel_count = _EXPANSION_FACTOR * case.width
    inputs_per_token = 2 * channel_count + 2 * _STATE_SIZE
    # Both passes read the inputs, and the backward pass writes their gradients. y is written, d_y is read.
    return 4 * case.batch_size * case.seq_len * (3 * inputs_per_token + 2 * channel_count)


@dataclass
class _ScanJob:
    """A job whose "losses" are the norms of the output and of each gradient, which are layout-independent."""

    run_step: Callable[[], Any]
    steps_per_round: int = 1
    param_count: int = 0

    def dispatch_steps(self, start_step: int, stop_step: int) -> LossFetcher:
        for _ in range(start_step, stop_step):
            outputs = self.run_step()

        def fetch_norms() -> list[float]:
            outputs[-1][0, 0, 0].item()  # Waits for the device in either framework.
            return [] if start_step else [float((array**2).sum()) ** 0.5 for array in outputs]

        return fetch_norms


def time_jax_scan(case: BenchmarkCase, settings: TimingSettings) -> Timing:
    """Time our implementation that `case.variant` names. The timing's `note` is the selected function."""
    import jax

    from analysis.benchmark.ours import get_peak_bytes
    from ltd_jax.ops.selective_scan import select_implementation
    from ltd_jax.runtime import devices

    devices.configure_jax()
    implementation = "auto" if case.variant == "default" else case.variant
    input_shape = case.batch_size, case.seq_len, _EXPANSION_FACTOR * case.width
    scan = select_implementation(implementation, input_shape, _STATE_SIZE, "float32")

    @jax.jit
    def run_forward_and_backward(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        y, pullback = jax.vjp(scan, *arrays[:-1])
        return y, *pullback(arrays[-1])

    arrays = jax.device_put(_make_inputs(case))

    def build_job() -> _ScanJob:
        compiled = devices.compile_for_device(jax.local_devices()[0], run_forward_and_backward.lower(*arrays))
        return _ScanJob(lambda: compiled(*arrays))

    timing = time_job(build_job, 1, case.platform, settings)
    timing.peak_bytes, timing.note = get_peak_bytes(case.platform), scan.__name__
    return timing


def time_torch_scan(case: BenchmarkCase, settings: TimingSettings) -> Timing:
    """Time the scan of the library that `case.variant` names: "mamba_ssm" or "mambapy"."""
    import torch

    from analysis.benchmark.torch_training import get_peak_bytes, get_torch_device

    arrays = _make_inputs(case)
    if case.variant == "mamba_ssm":
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn as scan

        # It expects the sequence axis last. The transposition is not timed.
        arrays = [array.swapaxes(-1, -2) for array in arrays]
    else:
        from mambapy.pscan import pscan

        arrays[2] = arrays[2].T

        def scan(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
            states = pscan(torch.exp(delta[..., None] * a), (delta * x)[..., None] * b[:, :, None])
            return (states @ c[..., None])[..., 0]

    *inputs, d_y = (torch.tensor(array.copy(), device=get_torch_device(case.platform)) for array in arrays)
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def run_forward_and_backward() -> tuple[Any, ...]:
        y = scan(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, d_y)

    def build_job() -> _ScanJob:
        if case.platform != "gpu":
            return _ScanJob(run_forward_and_backward)
        # A CUDA graph excludes Python's overhead from the kernel's time.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run_forward_and_backward()
        with torch.cuda.graph(graph, stream=stream):
            outputs = run_forward_and_backward()
        return _ScanJob(lambda: graph.replay() or outputs)

    timing = time_job(build_job, 1, case.platform, settings)
    timing.peak_bytes = get_peak_bytes(case.platform)
    return timing
