"""Gated linear attention (Yang et al., arXiv 2312.06635): a decay for each key channel."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from ltd_jax.models.backbone import Backbone
from ltd_jax.models.base import StateSize, check_head_count
from ltd_jax.models.layers import Activations, Linear, Norm
from ltd_jax.ops.linear_attention import linear_attention
from ltd_jax.ops.linear_attention.shapes import MIN_CHANNEL_LOG_DECAY

KERNEL_INIT = nn.initializers.normal(0.02)  # That of the authors' library, flash-linear-attention.
_DECAY_RANK = 16
_DECAY_TEMPERATURE = 16


class GatedOutput(nn.Module):
    """Normalizes each head, gates it by a projection of the layer's input, and projects back to the width."""

    @nn.compact
    def __call__(self, x: Activations, heads: Float[Array, "batch time heads value_dim"]) -> Activations:
        y = Norm(subtract_mean=False, name="norm")(heads.astype(x.dtype)).reshape(*x.shape[:2], -1)
        gate = Linear(y.shape[-1], kernel_init=KERNEL_INIT, name="gate")(x)
        return Linear(x.shape[-1], kernel_init=KERNEL_INIT, name="projection")(y * nn.silu(gate))


class GlaBlock(nn.Module):
    """The keys are half as wide as the values, as in the paper."""

    heads: int

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        batch_size, seq_len, width = x.shape

        def project_heads(name: str, size: int, inputs: Array = x, use_bias: bool = False) -> Array:
            y = Linear(size, use_bias, KERNEL_INIT, name=name)(inputs)
            return y.reshape(batch_size, seq_len, self.heads, -1)

        query, key = project_heads("query", width // 2), project_heads("key", width // 2)
        low_rank = Linear(_DECAY_RANK, kernel_init=KERNEL_INIT, name="decay_down")(x)
        decay_logits = project_heads("decay_up", width // 2, low_rank, use_bias=True).astype(jnp.float32)
        # The bound only binds for a logit below -64.
        log_decay = jnp.maximum(nn.log_sigmoid(decay_logits) / _DECAY_TEMPERATURE, MIN_CHANNEL_LOG_DECAY)
        y = linear_attention(query * query.shape[-1] ** -0.5, key, project_heads("value", width), log_decay)
        return GatedOutput(name="output")(x, y)

    @nn.nowrap
    def get_state_size(self, width: int) -> int:
        return width // 2 * width // self.heads


class Gla(Backbone):
    """A stack of gated linear attention and MLP blocks, with `heads` state matrices in each."""

    heads: int = 4

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        check_head_count(self.width, self.heads)
        if self.width % (2 * self.heads):
            raise ValueError(
                f"gla needs width ({self.width}) to be a multiple of twice the heads ({self.heads})."
            )

    def mixer(self) -> GlaBlock:
        return GlaBlock(self.heads, parent=None)

    def get_state_size(self) -> StateSize:
        return self.layers * self.mixer().get_state_size(self.width), 0
