"""Causal models in the styles of published Flax code. Each has only the fields that its style needs."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import ltd_jax


def init_sinusoidal(key, shape, dtype=jnp.float32):
    """Pseudorandom values without a PRNG, whose compilation would dominate the tests' time."""
    angles = np.arange(np.prod(shape)).reshape(shape) ** 2.0
    return jnp.asarray(np.exp(1j * angles) if dtype == jnp.complex64 else np.sin(angles), dtype) / 2


Dense = functools.partial(nn.Dense, kernel_init=init_sinusoidal)


class BaseModel(nn.Module):
    vocab_size: int
    width: int
    layers: int

    def embed_tokens(self, tokens):
        return nn.Embed(self.vocab_size, self.width, embedding_init=init_sinusoidal)(tokens)

    def compute_logits(self, x):
        return Dense(self.vocab_size)(x)


def scan_diagonal(decays, inputs):
    def combine_steps(left, right):
        return left[0] * right[0], right[0] * left[1] + right[1]

    return jax.lax.associative_scan(combine_steps, (jnp.broadcast_to(decays, inputs.shape), inputs), axis=-2)[
        1
    ]


class ComplexParameters(BaseModel):
    """A complex vector and a complex matrix, and a `dtype` field that is the state's dtype."""

    dtype: Any = jnp.complex64

    @nn.compact
    def __call__(self, tokens):
        decays = self.param("decays", init_sinusoidal, (self.width,), self.dtype)
        inputs = Dense(self.width, param_dtype=self.dtype)(self.embed_tokens(tokens))
        return self.compute_logits(scan_diagonal(decays, inputs).imag)


class SequenceLayer(nn.Module):
    """One unbatched sequence, with `setup`, a basis from `eigh` and a mode field."""

    width: int
    training: bool

    def setup(self):
        basis = jnp.linalg.eigh(jnp.diag(jnp.arange(self.width) + 1.0) + 0.1)[1]
        self.phases = self.param("phases", init_sinusoidal, (self.width,))
        self.mixing = self.param("mixing", lambda key: basis)
        self.dropout = nn.Dropout(0.2, broadcast_dims=[0], deterministic=not self.training)

    def __call__(self, x):
        return self.dropout(scan_diagonal(0.9 * jnp.exp(1j * self.phases), x @ self.mixing + 0j).real)


class BatchedByVmap(BaseModel):
    training: bool = True

    @nn.compact
    def __call__(self, tokens):
        rngs = {"params": False, "dropout": True}
        batched = nn.vmap(SequenceLayer, variable_axes={"params": None}, split_rngs=rngs, axis_name="batch")
        return self.compute_logits(batched(self.width, self.training)(self.embed_tokens(tokens)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        kernel_init = nn.with_partitioning(init_sinusoidal, ("data", None))
        x = x * self.param("gain", nn.initializers.ones, x.shape[-1:])
        return x + nn.tanh(nn.Dense(x.shape[-1], kernel_init=kernel_init)(nn.LayerNorm()(x))), None


JitBlock = nn.jit(Block)


class ScannedLayers(BaseModel):
    """Partitioned parameters, stacked by nn.scan on the axis `scan_axis`."""

    scan_axis: int = 0
    is_jitted: bool = False

    @nn.compact
    def __call__(self, tokens):
        stack = nn.scan(
            JitBlock if self.is_jitted else nn.remat(Block),
            variable_axes={"params": self.scan_axis},
            split_rngs={"params": True},
            length=self.layers,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return self.compute_logits(stack(name="stack")(self.embed_tokens(tokens), None)[0])


class Channel(nn.Module):
    @nn.compact
    def __call__(self, x):
        conv_kernel, length = self.param("conv_kernel", init_sinusoidal, (3,)), x.shape[-1]
        return jnp.fft.irfft(jnp.fft.rfft(x, 2 * length) * jnp.fft.rfft(conv_kernel, 2 * length))[
            ..., :length
        ]


class VmappedChannels(BaseModel):
    """An FFT convolution whose vectors nn.vmap stacks on their second axis."""

    @nn.compact
    def __call__(self, tokens):
        channels = nn.vmap(
            Channel, variable_axes={"params": 1}, split_rngs={"params": True}, in_axes=2, out_axes=2
        )
        return self.compute_logits(channels()(self.embed_tokens(tokens)))


class FlaxAttention(BaseModel):
    """A rate that must be a float, and a required keyword argument for the mode."""

    dropout_rate: float = 0.1

    @nn.compact
    def __call__(self, tokens, *, deterministic):
        x, mask = self.embed_tokens(tokens), nn.make_causal_mask(tokens)
        attention = nn.MultiHeadDotProductAttention(
            2, dropout_rate=self.dropout_rate, use_bias=False, kernel_init=init_sinusoidal
        )
        return self.compute_logits(x + attention(x, mask=mask, deterministic=deterministic))


class TrainArgument(BaseModel):
    """`nn.Dropout`, `ltd_jax.dropout` and a second RNG stream."""

    dropout_rate: float = 0.1

    @nn.compact
    def __call__(self, tokens, train=False):
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(self.embed_tokens(tokens))
        x = ltd_jax.dropout(self, x, self.dropout_rate)
        return self.compute_logits(x + jax.random.normal(self.make_rng("noise"), x.shape) if train else x)


class Constants(BaseModel):
    """Variables that never change, and values that are only sown."""

    @nn.compact
    def __call__(self, tokens):
        key = self.make_rng("params") if self.is_initializing() else None
        features = self.variable("constants", "features", init_sinusoidal, key, (self.width, self.width))
        salts = self.variable(
            "constants", "salts", jax.random.randint, key, (self.width,), -(2**31), 2**31 - 1
        )
        x = jnp.sin(self.embed_tokens(tokens) @ features.value + salts.value % 7)
        self.sow("losses", "activations", x)
        return self.compute_logits(x)


class TiedEmbedding(BaseModel):
    """A tuple as a parameter, a direct read of `variables`, weight normalization and a masked token."""

    @nn.compact
    def __call__(self, tokens):
        gain, shift = self.param(
            "affine", lambda key: (jnp.ones(self.width), np.zeros(self.width, np.float32))
        )
        convolution = nn.WeightNorm(nn.Conv(self.width, (2,), padding="CAUSAL", kernel_init=init_sinusoidal))
        x = convolution(self.embed_tokens(tokens)) * gain + shift
        logits = x @ self.variables["params"]["Embed_0"]["embedding"].T
        return logits.at[..., 1].set(-jnp.inf)


class Chunked(BaseModel):
    """Accepts only multiples of 16 tokens."""

    @nn.compact
    def __call__(self, tokens):
        chunks = self.embed_tokens(tokens).reshape(len(tokens), tokens.shape[1] // 16, 16, self.width)
        return self.compute_logits(chunks.cumsum(axis=2).reshape(*tokens.shape, self.width))


class Recurrent(BaseModel):
    @nn.compact
    def __call__(self, tokens):
        cell = nn.SimpleCell(self.width, kernel_init=init_sinusoidal, recurrent_kernel_init=init_sinusoidal)
        return self.compute_logits(nn.Sequential([nn.RNN(cell), nn.RMSNorm()])(self.embed_tokens(tokens)))


@jax.custom_vjp
def round_straight_through(x):
    return jnp.round(4 * x) / 4


round_straight_through.defvjp(lambda x: (round_straight_through(x), None), lambda _, gradient: (gradient,))


class Rematerialized(BaseModel):
    """A mode argument that must be positional, and a custom gradient."""

    @functools.partial(nn.remat, static_argnums=(2,))
    @nn.compact
    def __call__(self, tokens, is_training):
        x = nn.Dropout(0.3)(round_straight_through(self.embed_tokens(tokens)), deterministic=not is_training)
        return self.compute_logits(x)


class FixedPositions(BaseModel):
    """A sliced position table of exactly the longest input, with logical sharding annotations."""

    max_length: int = 16

    @nn.compact
    def __call__(self, tokens):
        initializer = nn.with_logical_partitioning(init_sinusoidal, ("length", "width"))
        position_table = self.param("kernel", initializer, (self.max_length, self.width))
        x = self.embed_tokens(tokens) + position_table[: tokens.shape[1]]
        return self.compute_logits(nn.with_logical_constraint(x, ("batch", "length", "width")))
