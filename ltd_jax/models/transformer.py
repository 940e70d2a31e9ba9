"""The decoder-only Transformer, with a choice of position encodings."""

from functools import partial

import jax.numpy as jnp
from flax import linen as nn

from ltd_jax.models import positions
from ltd_jax.models.backbone import Backbone
from ltd_jax.models.base import StateSize, check_choice, check_head_count, check_sizes
from ltd_jax.models.layers import Activations, Linear, LinearKernel, Logits, Tokens
from ltd_jax.ops import attention
from ltd_jax.ops.attention.shapes import BiasFunction, Heads
from ltd_jax.ops.convolution import causal_convolution

_INPUT_ENCODINGS = ("sinusoidal", "none", "random")  # These do not alter the attention.
_BIAS_FUNCTIONS = {"alibi": positions.compute_alibi_bias, "hard_alibi": positions.compute_hard_alibi_bias}
POSITION_ENCODINGS = (*_INPUT_ENCODINGS, "rope", *_BIAS_FUNCTIONS, "stick_breaking")


def _has_default_attention(module: "SelfAttention | Transformer") -> bool:
    """Whether `attention.self_attention` can compute the projections and the attention together."""
    return module.attention == "auto" and module.positions in _INPUT_ENCODINGS and module.window is None


class SelfAttention(nn.Module):
    """Multi-head causal self-attention. `Transformer` describes the fields."""

    heads: int
    positions: str
    conv_width: int
    attention: str
    window: int | None = None

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        width = x.shape[-1]
        if self.conv_width > 1:
            conv_kernel = self.param("conv_kernel", nn.initializers.lecun_normal(), (self.conv_width, width))
            x = x + causal_convolution(x, conv_kernel.astype(x.dtype))
        kernels = [LinearKernel(name=name)(width, width) for name in ("query", "key", "value")]
        if _has_default_attention(self):
            attention_output = attention.self_attention(x, kernels, self.heads)
        else:
            query, key, value = attention.project_heads(x, kernels, self.heads)
            attention_output = self._attend_heads(query, key, value).reshape(x.shape)
        return Linear(width, name="output")(attention_output)

    def _attend_heads(self, query: Heads, key: Heads, value: Heads) -> Heads:
        if self.positions == "stick_breaking":
            return attention.stick_breaking_attention(query, key, value)
        if self.positions == "rope":
            query, key = positions.apply_rope(query), positions.apply_rope(key)
        bias_function = _BIAS_FUNCTIONS.get(self.positions)
        bias: BiasFunction | None = partial(bias_function, self.heads) if bias_function else None
        if self.window is not None:
            bias = partial(positions.compute_window_bias, self.window, bias)
        return attention.causal_attention(query, key, value, bias, implementation=self.attention)


class Transformer(Backbone):
    """A stack of self-attention and MLP blocks.

    Attributes:
        heads: The number of attention heads.
        positions: One of `POSITION_ENCODINGS`.
        conv_width: If above 1, a causal convolution over that many tokens precedes each attention.
        attention: The implementation: "auto", "portable" or "cudnn".
        window: If not None, each token attends only to that many tokens, itself included.
    """

    heads: int = 4
    positions: str = "sinusoidal"
    conv_width: int = 1
    attention: str = "auto"
    window: int | None = None

    search_space = {"heads": [2, 4, 8]}

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        check_head_count(self.width, self.heads)
        check_sizes(conv_width=self.conv_width)
        check_choice("positions", self.positions, POSITION_ENCODINGS)
        check_choice("attention", self.attention, attention.IMPLEMENTATIONS)
        head_dim = self.width // self.heads
        if self.positions == "rope" and head_dim % 2:
            raise ValueError(f"positions='rope' needs an even width / heads, not {head_dim}.")
        if self.attention == "cudnn" and self.positions in (*_BIAS_FUNCTIONS, "stick_breaking"):
            raise ValueError(f"positions={self.positions!r} needs attention='portable'.")
        if self.window is not None:
            check_sizes(window=self.window)
            if self.attention == "cudnn" or self.positions == "stick_breaking":
                raise ValueError("window supports neither attention='cudnn' nor positions='stick_breaking'.")
        attention.check_implementation(self.attention, head_dim, self.dtype)

    def __call__(self, tokens: Tokens) -> Logits:
        batch_size, seq_len = tokens.shape
        if _has_default_attention(self):
            # Padding the tokens once is cheaper than padding and slicing the activations of every layer.
            shape = (batch_size, seq_len, self.width)
            if extra_steps := attention.get_preferred_padding(shape, self.heads, self.dtype):
                tokens = jnp.pad(tokens, ((0, 0), (0, extra_steps)))
        return super().__call__(tokens)[:, :seq_len]

    def mixer(self) -> nn.Module:
        return SelfAttention(self.heads, self.positions, self.conv_width, self.attention, self.window)

    def get_state_size(self) -> StateSize:
        conv_size, size_per_token = (
            self.layers * (self.conv_width - 1) * self.width,
            2 * self.layers * self.width,
        )
        if self.window is None:
            return conv_size, size_per_token
        return conv_size + (self.window - 1) * size_per_token, 0

    def add_positions(self, x: Activations) -> Activations:
        _, seq_len, width = x.shape
        if self.positions == "random" and self.has_rng("dropout"):
            sinusoids = positions.sample_random_sinusoids(self.make_rng("dropout"), seq_len, width)
            return x + sinusoids.astype(x.dtype)[None]
        if self.positions in ("sinusoidal", "random"):
            return x + jnp.asarray(positions.compute_sinusoids(seq_len, width), x.dtype)[None]
        return x


class TransformerNope(Transformer):
    """A Transformer with no position encoding (NoPE)."""

    positions: str = "none"
