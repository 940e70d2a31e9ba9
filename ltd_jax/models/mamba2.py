"""Mamba-2 (Dao and Gu, arXiv 2405.21060): a scalar decay for each head, and one B and C for all heads."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from ltd_jax.models.backbone import Backbone
from ltd_jax.models.base import StateSize, check_head_count, check_sizes
from ltd_jax.models.layers import Activations, Linear, Norm, broadcast_like
from ltd_jax.models.mamba import create_uniform_init, init_delta_bias
from ltd_jax.ops.convolution import causal_convolution
from ltd_jax.ops.linear_attention import linear_attention

_MAX_INITIAL_RATE = 16


class HeadDecay(nn.Module):
    """Each head's step size delta and its log decay, `-delta * exp(A_log)`. Gated DeltaNet uses it too."""

    heads: int
    min_initial_rate: float
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: Activations) -> tuple[Float[Array, "batch time heads 1"], ...]:
        def init_a_log(key: PRNGKeyArray) -> Float[Array, " heads"]:
            rates = jax.random.uniform(
                key, (self.heads,), minval=self.min_initial_rate, maxval=_MAX_INITIAL_RATE
            )
            return jnp.log(rates)

        delta = Linear(self.heads, kernel_init=self.kernel_init, name="delta")(x).astype(jnp.float32)
        delta = nn.softplus(
            delta + broadcast_like(self.param("delta_bias", init_delta_bias, self.heads), delta)
        )
        log_decay = -delta * broadcast_like(jnp.exp(self.param("A_log", init_a_log)), delta)
        return delta[..., None], log_decay[..., None]


class Mamba2Block(nn.Module):
    """Mamba-2's mixer. `output_scale` scales the initial output projection; `Mamba2` has the other fields."""

    heads: int
    state_size: int
    conv_width: int
    expansion: int
    output_scale: float

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        batch_size, seq_len, width = x.shape
        inner_size, kernel_init = self.expansion * width, create_uniform_init()

        def project_and_convolve(name: str, size: int) -> Float[Array, "batch time size"]:
            y = Linear(size, kernel_init=kernel_init, name=name)(x)
            conv_kernel = self.param(f"{name}_conv_kernel", kernel_init, (self.conv_width, size))
            conv_bias = self.param(f"{name}_conv_bias", nn.initializers.zeros, (size,))
            return nn.silu(causal_convolution(y, conv_kernel.astype(y.dtype)) + broadcast_like(conv_bias, y))

        inputs = project_and_convolve("input", inner_size).reshape(batch_size, seq_len, self.heads, -1)
        b, c = (project_and_convolve(name, self.state_size)[:, :, None] for name in ("b", "c"))
        delta, log_decay = HeadDecay(self.heads, 1, kernel_init, name="decay")(x)
        skip_gain = self.param("D", nn.initializers.ones, (self.heads,))[None, None, :, None]
        y = linear_attention(c, b, delta * inputs, log_decay) + skip_gain * inputs
        gate = Linear(inner_size, kernel_init=kernel_init, name="gate")(x)
        y = Norm(subtract_mean=False, name="norm")(y.reshape(gate.shape).astype(x.dtype) * nn.silu(gate))
        return Linear(width, kernel_init=create_uniform_init(self.output_scale), name="output")(y)

    @nn.nowrap
    def get_state_size(self, width: int) -> int:
        inner_size = self.expansion * width
        return inner_size * self.state_size + (self.conv_width - 1) * (inner_size + 2 * self.state_size)


class Mamba2(Backbone):
    """A stack of Mamba-2 blocks, with RMSNorm and no MLPs.

    Attributes:
        heads: The number of decays in a layer.
        state_size: The size of each channel's state.
        conv_width: The number of tokens that the causal convolution spans.
        expansion: The ratio of the inner width to `width`.
    """

    heads: int = 4
    state_size: int = 64
    conv_width: int = 4
    expansion: int = 2

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        check_head_count(self.width, self.heads)
        check_sizes(state_size=self.state_size, conv_width=self.conv_width, expansion=self.expansion)

    def mixer(self) -> Mamba2Block:
        sizes = self.heads, self.state_size, self.conv_width, self.expansion
        return Mamba2Block(*sizes, output_scale=self.layers**-0.5, parent=None)

    def mlp(self) -> None:
        return None

    def norm(self) -> nn.Module:
        return Norm(subtract_mean=False)

    def get_state_size(self) -> StateSize:
        return self.layers * self.mixer().get_state_size(self.width), 0
