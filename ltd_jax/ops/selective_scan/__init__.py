"""Mamba's selective scan, from a zero state and in float32."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ltd_jax.ops import hopper
from ltd_jax.ops.hopper import verification
from ltd_jax.ops.selective_scan.chunked import chunked_scan
from ltd_jax.ops.selective_scan.sequential import sequential_scan
from ltd_jax.ops.selective_scan.shapes import HOPPER_CHANNELS_PER_BLOCK, Channels, DecayRates, Selection
from ltd_jax.runtime import devices

ScanFunction = Callable[[Channels, Channels, DecayRates, Selection, Selection], Channels]

_PORTABLE_SCANS: dict[str, ScanFunction] = {"associative": chunked_scan, "sequential": sequential_scan}
IMPLEMENTATIONS = ("auto", *_PORTABLE_SCANS)


def selective_scan(
    x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection, implementation: str = "auto"
) -> Channels:
    """Compute `y` with one of `IMPLEMENTATIONS`. All inputs but `x` must be float32.

    h[t] = exp(delta[t] * a) * h[t - 1] + delta[t] * x[t] * b[t]
    y[t] = sum over the state axis of c[t] * h[t]
    """
    return select_implementation(implementation, x.shape, len(a), x.dtype)(x, delta, a, b, c)


def select_implementation(
    name: str, shape: tuple[int, ...], state_size: int, dtype: DTypeLike
) -> ScanFunction:
    """The function that `selective_scan` calls for the implementation `name`, given x's shape and dtype."""
    if name != "auto":
        return _PORTABLE_SCANS[name]
    if not _can_use_hopper(shape, state_size, dtype):
        return sequential_scan if devices.is_cpu() else chunked_scan
    from ltd_jax.ops.selective_scan.hopper_kernel import fused_scan

    return fused_scan


def _can_use_hopper(shape: tuple[int, ...], state_size: int, dtype: DTypeLike) -> bool:
    batch_size, seq_len, channel_count = shape
    return (
        batch_size <= hopper.MAX_GRID_SIZE
        and state_size in (8, 16, 32, 64)
        and channel_count % HOPPER_CHANNELS_PER_BLOCK == 0
        and hopper.is_enabled()
        and verification.is_verified(
            "selective_scan",
            _create_comparison,
            batch_size=batch_size,
            seq_len=seq_len,
            channel_count=channel_count,
            state_size=state_size,
            dtype=jnp.dtype(dtype),
        )
    )


def _create_comparison(
    batch_size: int, seq_len: int, channel_count: int, state_size: int, dtype: DTypeLike
) -> verification.Comparison:
    from ltd_jax.ops.selective_scan.hopper_kernel import fused_scan

    x_shape, selection_shape = (batch_size, seq_len, channel_count), (batch_size, seq_len, state_size)
    x, delta, a, b, c = verification.sample_inputs(
        x_shape, x_shape, (state_size, channel_count), selection_shape, selection_shape
    )
    inputs = [x.astype(dtype), 0.03 * np.abs(delta), -np.abs(a), b, c]
    tolerance = 1e-4 if jnp.dtype(dtype) == jnp.float32 else 0.01
    return verification.Comparison(fused_scan, chunked_scan, inputs, tolerance)
