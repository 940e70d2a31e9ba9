"""LayerNorm and RMSNorm, with a backward pass that needs fewer reductions than autodiff's."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.ops.dense import sum_first_axis, sum_last_axis
from ltd_jax.runtime import devices

_EPSILON = 1e-5

Rows = Float[Array, "row width"]
Gain = Float[Array, "1 width"]
RowStatistic = Float[Array, "row 1"]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def normalize_rows(x: Rows, gain: Gain, subtract_mean: bool) -> Rows:
    """Apply LayerNorm without a bias if `subtract_mean`, and RMSNorm otherwise. Computes in float32."""
    return (_standardize_rows(x, subtract_mean)[0] * gain).astype(x.dtype)


def _compute_row_mean(x: Rows) -> RowStatistic:
    return sum_last_axis(x) / x.shape[-1]


def _standardize_rows(x: Rows, subtract_mean: bool) -> tuple[Rows, RowStatistic]:
    x = x.astype(jnp.float32)
    if subtract_mean:
        x = x - _compute_row_mean(x)
    inverse_rms = jax.lax.rsqrt(_compute_row_mean(jnp.square(x)) + _EPSILON)
    return x * inverse_rms, inverse_rms


def _run_forward(x: Rows, gain: Gain, subtract_mean: bool) -> tuple[Rows, tuple[Rows, Gain]]:
    return normalize_rows(x, gain, subtract_mean), (x, gain)


def _run_backward(subtract_mean: bool, residuals: tuple[Rows, Gain], d_output: Rows) -> tuple[Rows, Gain]:
    # If the two passes share nothing but `x`, XLA compiles each to one GPU kernel.
    x, gain = residuals if devices.is_cpu() else jax.lax.optimization_barrier(residuals)
    standardized, inverse_rms = _standardize_rows(x, subtract_mean)
    d_standardized = d_output * gain
    d_x = d_standardized - standardized * _compute_row_mean(d_standardized * standardized)
    if subtract_mean:
        d_x = d_x - _compute_row_mean(d_standardized)
    return (d_x * inverse_rms).astype(x.dtype), sum_first_axis(d_output * standardized)


normalize_rows.defvjp(_run_forward, _run_backward)
