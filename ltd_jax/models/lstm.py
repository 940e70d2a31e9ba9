"""The stacked LSTM, alone or with one attention head over its top layer. Its layers are time-major."""

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ltd_jax.models.base import SequenceModel, StateSize
from ltd_jax.models.layers import Activations, Linear, Logits, Tokens, dropout, embed_tokens
from ltd_jax.ops.attention import single_head_attention
from ltd_jax.ops.lstm import lstm_scan
from ltd_jax.ops.lstm.shapes import StateSequence


def _init_gate_bias(key: PRNGKeyArray, width: int) -> Float[Array, " 4*width"]:
    """One for the forget gate, and zero for the others."""
    return jnp.repeat(jnp.array([0.0, 1.0, 0.0, 0.0]), width)


class LstmRecurrence(nn.Module):
    """An LSTM layer without its input projection. `dtype` is that of the hidden states."""

    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, input_projection: Float[Array, "*rows 4*width"], tokens: Int[Array, "time batch"] | None = None
    ) -> StateSequence:
        """`input_projection` is [time, batch, 4*width] or, given `tokens`, a table with a row per token."""
        width = input_projection.shape[-1] // 4
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, 4 * width))
        bias = self.param("bias", _init_gate_bias, width)[None]
        if tokens is not None:  # The bias is cheaper to add to the table than at every step.
            input_projection = embed_tokens(input_projection + bias, tokens, self.dtype)
            bias = jnp.zeros_like(bias)
        return lstm_scan(input_projection, kernel.astype(self.dtype), bias.astype(self.dtype))


class Lstm(SequenceModel):
    """An embedding, `layers` LSTM layers, and a head."""

    @nn.compact
    def __call__(self, tokens: Tokens) -> Logits:
        x = self.create_embedding()
        for layer_index in range(self.layers):
            # The first layer projects the embedding table, which has fewer rows than the batch has tokens.
            table_indices = tokens.T if layer_index == 0 else None
            input_projection = Linear(4 * self.width, name=f"input_{layer_index}")(x)
            x = LstmRecurrence(self.dtype, name=f"recurrence_{layer_index}")(input_projection, table_indices)
            x = dropout(self, x, self.dropout_rate)
        return self.apply_head(self.read_out(x.swapaxes(0, 1)))

    def read_out(self, states: Activations) -> Activations:
        """Map the top layer's hidden states to the head's input."""
        return states

    def get_state_size(self) -> StateSize:
        return 2 * self.layers * self.width, 0


class LstmAttention(Lstm):
    """An LSTM whose top states attend causally to each other. The context feeds only the head."""

    def read_out(self, states: Activations) -> Activations:
        query = Linear(self.width, name="query")(states)
        context = single_head_attention(query, key=states, value=states)
        return jnp.tanh(Linear(self.width, name="combine")(jnp.concatenate([states, context], axis=-1)))

    def get_state_size(self) -> StateSize:
        return super().get_state_size()[0], self.width  # A top state is both a key and a value.
