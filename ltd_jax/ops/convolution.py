"""A short causal depthwise convolution."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.ops.dense import flatten_rows, sum_first_axis

Channels = Float[Array, "batch time channel"]
ConvKernel = Float[Array, "conv_width channel"]


@jax.custom_vjp
def causal_convolution(x: Channels, conv_kernel: ConvKernel) -> Channels:
    """Convolve each channel of `x` over time. `conv_kernel[-1 - i]` weights the input `i` steps earlier."""
    conv_width = len(conv_kernel)
    return _sum_weighted(_slice_windows(x, conv_width, left_padding=conv_width - 1), conv_kernel)


def _slice_windows(x: Channels, window_count: int, left_padding: int) -> list[Channels]:
    padded = jnp.pad(x, ((0, 0), (left_padding, window_count - 1 - left_padding), (0, 0)))
    return [padded[:, start : start + x.shape[1]] for start in range(window_count)]


def _sum_weighted(windows: list[Channels], conv_kernel: ConvKernel) -> Channels:
    first, *rest = (window * row[None, None] for window, row in zip(windows, conv_kernel, strict=True))
    return sum(rest, first)


def _run_forward(x: Channels, conv_kernel: ConvKernel) -> tuple[Channels, tuple[Channels, ConvKernel]]:
    return causal_convolution(x, conv_kernel), (x, conv_kernel)


def _run_backward(residuals: tuple[Channels, ConvKernel], d_output: Channels) -> tuple[Channels, ConvKernel]:
    x, conv_kernel = residuals
    d_windows = _slice_windows(d_output, len(conv_kernel), left_padding=0)[::-1]
    d_kernel_rows = [sum_first_axis(flatten_rows(d_window * x)) for d_window in d_windows]
    return _sum_weighted(d_windows, conv_kernel), jnp.concatenate(d_kernel_rows)


causal_convolution.defvjp(_run_forward, _run_backward)
