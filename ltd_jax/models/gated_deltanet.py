"""Gated DeltaNet (Yang et al., arXiv 2412.06464): Mamba-2's decay, and writes by the delta rule."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from ltd_jax.models.backbone import Backbone
from ltd_jax.models.base import StateSize, check_boolean, check_head_count, check_sizes
from ltd_jax.models.gla import KERNEL_INIT, GatedOutput
from ltd_jax.models.layers import Activations, Linear
from ltd_jax.models.mamba2 import HeadDecay
from ltd_jax.ops.convolution import causal_convolution
from ltd_jax.ops.dense import sum_last_axis
from ltd_jax.ops.linear_attention import linear_attention

Heads = Float[Array, "batch time heads head_dim"]

_MIN_INITIAL_RATE = 1e-3  # The authors draw from 0, whose logarithm is infinite.
_EPSILON = 1e-6


class GatedDeltaNetBlock(nn.Module):
    """`GatedDeltaNet` describes the fields."""

    heads: int
    conv_width: int
    expansion: int
    negative_eigenvalues: bool

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        batch_size, seq_len, width = x.shape

        def project_heads(name: str, size: int) -> Heads:
            conv_kernel = self.param(f"{name}_conv_kernel", KERNEL_INIT, (self.conv_width, size))
            y = causal_convolution(
                Linear(size, kernel_init=KERNEL_INIT, name=name)(x), conv_kernel.astype(x.dtype)
            )
            return nn.silu(y).reshape(batch_size, seq_len, self.heads, -1)

        query, key = (_normalize_length(project_heads(name, width)) for name in ("query", "key"))
        value = project_heads("value", self.expansion * width)
        _, log_decay = HeadDecay(self.heads, _MIN_INITIAL_RATE, KERNEL_INIT, name="decay")(x)
        beta = nn.sigmoid(Linear(self.heads, kernel_init=KERNEL_INIT, name="beta")(x).astype(jnp.float32))
        # A step multiplies the state by I - beta k kᵀ, whose eigenvalue along k is 1 - beta.
        beta = (2 if self.negative_eigenvalues else 1) * beta[..., None]
        y = linear_attention(query * query.shape[-1] ** -0.5, key, value, log_decay, beta)
        return GatedOutput(name="output")(x, y)

    @nn.nowrap
    def get_state_size(self, width: int) -> int:
        value_width = self.expansion * width
        return width * value_width // self.heads + (self.conv_width - 1) * (2 * width + value_width)


class GatedDeltaNet(Backbone):
    """A stack of Gated DeltaNet and MLP blocks.

    Attributes:
        heads: The number of state matrices in a layer.
        conv_width: The number of tokens that the causal convolution spans.
        expansion: The ratio of the values' width to `width`, which is that of the keys.
        negative_eigenvalues: Lets a step reflect the state, as parity needs (arXiv 2411.12537).
    """

    heads: int = 4
    conv_width: int = 4
    expansion: int = 2
    negative_eigenvalues: bool = False

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        check_head_count(self.width, self.heads)
        check_sizes(conv_width=self.conv_width, expansion=self.expansion)
        check_boolean("negative_eigenvalues", self.negative_eigenvalues)

    def mixer(self) -> GatedDeltaNetBlock:
        fields = self.heads, self.conv_width, self.expansion, self.negative_eigenvalues
        return GatedDeltaNetBlock(*fields, parent=None)

    def get_state_size(self) -> StateSize:
        return self.layers * self.mixer().get_state_size(self.width), 0


def _normalize_length(x: Heads) -> Heads:
    """In float32: a key that rounding made longer than 1 would let reflections amplify the state."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(sum_last_axis(jnp.square(x)) + _EPSILON)
