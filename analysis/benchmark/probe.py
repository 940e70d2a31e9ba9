"""Identifying JAX's device and measuring its peak compute rate and memory bandwidth."""

import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

from analysis.benchmark.cases import DeviceInfo
from ltd_jax.runtime import devices

# Enough repetitions to outlast transient load on a shared machine.
_REPEAT_COUNT = 200


def measure_device(requested_precision: str) -> DeviceInfo:
    """Return the first local device, with its peak rates at `requested_precision`, which may be "auto"."""
    devices.configure_jax()
    device = jax.local_devices()[0]
    precision, is_cpu = devices.resolve_precision(requested_precision, device), device.platform == "cpu"
    matrix_size, vector_size = (1024, 2**25) if is_cpu else (8192, 2**28)
    # Random values, because a GPU multiplies constants at lower power and so at a higher clock rate.
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), precision)
    square, increment = jax.jit(lambda x: x @ x), jax.jit(lambda x: x + 1, donate_argnums=0)
    vector = jnp.zeros(vector_size)

    def increment_vector() -> jax.Array:
        nonlocal vector
        vector = increment(vector)
        return vector

    flops_per_second = 2 * matrix_size**3 / _measure_min_seconds(lambda: square(matrix))
    bytes_per_second = 8 * vector_size / _measure_min_seconds(increment_vector)  # Reads 4 bytes, writes 4.
    core_count = devices.get_core_count()
    name = f"CPU, {core_count} cores" if is_cpu else device.device_kind
    return DeviceInfo(device.platform, name, precision, core_count, flops_per_second, bytes_per_second)


def _measure_min_seconds(function: Callable[[], jax.Array]) -> float:
    return min(timeit.repeat(lambda: function().block_until_ready(), number=1, repeat=_REPEAT_COUNT))
