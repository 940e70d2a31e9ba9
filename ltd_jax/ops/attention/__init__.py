"""Causal dot-product attention and its variants. Scores and their softmax are float32."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ltd_jax.ops import hopper
from ltd_jax.ops.attention import cudnn, portable
from ltd_jax.ops.attention.moving import moving_attention
from ltd_jax.ops.attention.portable import stick_breaking_attention
from ltd_jax.ops.attention.shapes import HOPPER_LENGTH_MULTIPLE, Activations, BiasFunction, Heads, PackedQkv
from ltd_jax.ops.dense import project
from ltd_jax.ops.hopper import verification

__all__ = [
    "IMPLEMENTATIONS",
    "causal_attention",
    "check_implementation",
    "get_preferred_padding",
    "moving_attention",
    "project_heads",
    "self_attention",
    "single_head_attention",
    "stick_breaking_attention",
]

IMPLEMENTATIONS = ("auto", "portable", "cudnn")

QkvKernels = Sequence[Float[Array, "width width"]]


def causal_attention(
    query: Heads, key: Heads, value: Heads, bias: BiasFunction | None = None, implementation: str = "auto"
) -> Heads:
    """Causal softmax attention over separate heads.

    The Hopper kernel needs packed inputs, so only `self_attention` and `single_head_attention` select it.

    Args:
        query, key, value: Unscaled, and of one dtype.
        bias: Maps distances to a term of the scores, which gets no gradient.
        implementation: One of `IMPLEMENTATIONS`. "cudnn" applies only to bfloat16 without a bias, so that a
            model trained with it can be evaluated in float32 on any device.
    """
    if implementation == "cudnn" and query.dtype == jnp.bfloat16 and bias is None:
        return cudnn.causal_attention(query, key, value)
    return portable.causal_attention(query, key, value, bias)


def self_attention(x: Activations, kernels: QkvKernels, head_count: int) -> Activations:
    """Project `x` by the query, key and value `kernels`, and apply causal attention without a bias."""
    if _can_use_hopper(x.shape, head_count, x.dtype):
        return _attend_on_hopper(project(x, jnp.hstack(kernels)), head_count)
    query, key, value = project_heads(x, kernels, head_count)
    return portable.causal_attention(query, key, value).reshape(x.shape)


def single_head_attention(query: Activations, key: Activations, value: Activations) -> Activations:
    """Causal attention without a bias, with one head that spans the width."""
    if _can_use_hopper(query.shape, 1, query.dtype):
        return _attend_on_hopper(jnp.concatenate([query, key, value], axis=-1), 1)
    return portable.causal_attention(query[:, :, None], key[:, :, None], value[:, :, None])[:, :, 0]


def project_heads(x: Activations, kernels: QkvKernels, head_count: int) -> list[Heads]:
    """Project `x` by each of `kernels`, and split each result into `head_count` heads."""
    return [project(x, kernel).reshape(*x.shape[:2], head_count, -1) for kernel in kernels]


def get_preferred_padding(shape: tuple[int, ...], head_count: int, dtype: DTypeLike) -> int:
    """The number of time steps that `self_attention` would append internally to an input of `shape`."""
    return -shape[1] % HOPPER_LENGTH_MULTIPLE if _can_use_hopper(shape, head_count, dtype) else 0


def check_implementation(implementation: str, head_dim: int, dtype: DTypeLike) -> None:
    """Raise a ValueError if `causal_attention` cannot run `implementation` on this device."""
    if implementation == "cudnn" and dtype == jnp.bfloat16:
        cudnn.check_support(head_dim)


def _can_use_hopper(shape: tuple[int, ...], head_count: int, dtype: DTypeLike) -> bool:
    batch_size, seq_len, width = shape
    return (
        dtype == jnp.bfloat16
        and batch_size <= hopper.MAX_GRID_SIZE
        and seq_len <= 128
        and width % 64 == 0
        and width // head_count in (16, 32, 64, 128)
        and hopper.is_enabled()
        and verification.is_verified(
            "attention",
            _create_comparison,
            batch_size=batch_size,
            seq_len=seq_len + -seq_len % HOPPER_LENGTH_MULTIPLE,
            width=width,
            head_count=head_count,
        )
    )


def _attend_on_hopper(qkv: PackedQkv, head_count: int) -> Activations:
    from ltd_jax.ops.attention.hopper_kernel import fused_attention

    return fused_attention(qkv, head_count)


def _create_comparison(batch_size: int, seq_len: int, width: int, head_count: int) -> verification.Comparison:
    def attend_portably(qkv: PackedQkv) -> Activations:
        query, key, value = (x.reshape(batch_size, seq_len, head_count, -1) for x in jnp.split(qkv, 3, -1))
        return portable.causal_attention(query, key, value).reshape(batch_size, seq_len, width)

    (qkv,) = verification.sample_inputs((batch_size, seq_len, 3 * width))
    fused = partial(_attend_on_hopper, head_count=head_count)
    return verification.Comparison(fused, attend_portably, [qkv.astype(jnp.bfloat16)], tolerance=0.02)
