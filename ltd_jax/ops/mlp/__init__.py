"""A two-layer ReLU MLP without biases."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ltd_jax.ops import hopper
from ltd_jax.ops.dense import flatten_rows
from ltd_jax.ops.hopper import verification
from ltd_jax.ops.mlp import portable
from ltd_jax.ops.mlp.shapes import HOPPER_ROWS_PER_BLOCK, DownKernel, UpKernel


def relu_mlp(x: Float[Array, "*rows width"], up: UpKernel, down: DownKernel) -> Float[Array, "*rows width"]:
    """Compute `relu(x @ up) @ down` in the dtype of `x`, for a hidden size of `4 * width`."""
    if not _can_use_hopper(math.prod(x.shape[:-1]), x.shape[-1], x.dtype):
        return portable.relu_mlp(x, up, down)
    from ltd_jax.ops.mlp.hopper_kernel import fused_mlp

    return fused_mlp(flatten_rows(x), up.astype(x.dtype), down.astype(x.dtype)).reshape(x.shape)


def _can_use_hopper(row_count: int, width: int, dtype: DTypeLike) -> bool:
    return (
        dtype == jnp.bfloat16
        and row_count % HOPPER_ROWS_PER_BLOCK == 0
        and width in (64, 128)  # Wider outputs do not fit in a block's registers.
        and hopper.is_enabled(is_default=False)
        and verification.is_verified("mlp", _create_comparison, row_count=row_count, width=width)
    )


def _create_comparison(row_count: int, width: int) -> verification.Comparison:
    from ltd_jax.ops.mlp.hopper_kernel import fused_mlp

    x, up, down = verification.sample_inputs((row_count, width), (width, 4 * width), (4 * width, width))
    inputs = [array.astype(jnp.bfloat16) for array in (x, up / width**0.5, down)]
    return verification.Comparison(fused_mlp, portable.relu_mlp, inputs, tolerance=0.02)
