"""Mamba-1 (Gu and Dao, 2024). The `inner` axis is the expanded width, and `state` each channel's state."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray

from ltd_jax.models.backbone import Backbone
from ltd_jax.models.base import StateSize, check_choice, check_sizes
from ltd_jax.models.layers import Activations, Linear, Norm, broadcast_like
from ltd_jax.ops.convolution import causal_convolution
from ltd_jax.ops.selective_scan import IMPLEMENTATIONS, selective_scan

_INITIAL_DELTA_RANGE = (0.001, 0.1)


def create_uniform_init(scale: float = 1.0) -> Initializer:
    """Uniform within ±scale / sqrt(fan_in), as in the authors' PyTorch layers."""
    return nn.initializers.variance_scaling(scale**2 / 3, "fan_in", "uniform")


def init_delta_bias(key: PRNGKeyArray, inner_size: int) -> Float[Array, " inner"]:
    log_min, log_max = map(math.log, _INITIAL_DELTA_RANGE)
    delta = jnp.exp(jax.random.uniform(key, (inner_size,), minval=log_min, maxval=log_max))
    return jnp.log(jnp.expm1(delta))  # The inverse of softplus.


def _init_a_log(key: PRNGKeyArray, state_size: int, inner_size: int) -> Float[Array, "state inner"]:
    return jnp.log(jnp.outer(jnp.arange(1.0, state_size + 1), jnp.ones(inner_size)))


class MambaBlock(nn.Module):
    """Mamba's mixer. `output_scale` scales the initial output projection; `Mamba` has the other fields."""

    state_size: int
    conv_width: int
    expansion: int
    output_scale: float
    scan: str

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        width = x.shape[-1]
        inner_size, delta_rank = self.expansion * width, math.ceil(width / 16)
        kernel_init = create_uniform_init()
        conv_kernel = self.param("conv_kernel", kernel_init, (self.conv_width, inner_size))
        conv_bias = self.param("conv_bias", nn.initializers.zeros, (inner_size,))
        delta_bias = self.param("delta_bias", init_delta_bias, inner_size)
        a = -jnp.exp(self.param("A_log", _init_a_log, self.state_size, inner_size))
        skip_gain = self.param("D", nn.initializers.ones, (inner_size,))

        gate = Linear(inner_size, kernel_init=kernel_init, name="gate")(x)
        x = Linear(inner_size, kernel_init=kernel_init, name="input")(x)
        x = nn.silu(causal_convolution(x, conv_kernel.astype(x.dtype)) + broadcast_like(conv_bias, x))

        # The selection mechanism: delta, b and c depend on the input.
        selection = Linear(delta_rank + 2 * self.state_size, kernel_init=kernel_init, name="selection")(x)
        low_rank_delta, b, c = jnp.split(selection, [delta_rank, delta_rank + self.state_size], axis=-1)
        delta = Linear(inner_size, kernel_init=kernel_init, name="delta")(low_rank_delta)
        delta, b, c = (array.astype(jnp.float32) for array in (delta, b, c))
        delta = nn.softplus(delta + broadcast_like(delta_bias, delta))

        # Initialization discards the output, so it need not wait for the verification of a fused kernel.
        implementation = "sequential" if self.is_initializing() else self.scan
        y = selective_scan(x, delta, a, b, c, implementation) + x * broadcast_like(skip_gain, delta)
        gated = y.astype(gate.dtype) * nn.silu(gate)
        return Linear(width, kernel_init=create_uniform_init(self.output_scale), name="output")(gated)


class Mamba(Backbone):
    """A stack of Mamba blocks, with RMSNorm and no MLPs.

    Attributes:
        state_size: The size of each channel's state.
        conv_width: The number of tokens that the causal convolution spans.
        expansion: The ratio of the inner width to `width`.
        scan: The implementation of the selective scan: "auto", "associative" or "sequential".
    """

    state_size: int = 16
    conv_width: int = 4
    expansion: int = 2
    scan: str = "auto"

    no_decay = ("A_log", "D")

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        check_sizes(state_size=self.state_size, conv_width=self.conv_width, expansion=self.expansion)
        check_choice("scan", self.scan, IMPLEMENTATIONS)

    def mixer(self) -> nn.Module:
        return MambaBlock(
            self.state_size, self.conv_width, self.expansion, self.layers**-0.5, self.scan, parent=None
        )

    def mlp(self) -> None:
        return None

    def norm(self) -> nn.Module:
        return Norm(subtract_mean=False)

    def get_state_size(self) -> StateSize:
        return self.layers * self.expansion * self.width * (self.state_size + self.conv_width - 1), 0
