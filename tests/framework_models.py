"""PyTorch, NNX and Equinox models that use their framework's less common features."""

import equinox as eqx
import jax
import jax.numpy as jnp
import torch
from flax import nnx
from torch import nn
from torch.utils.checkpoint import checkpoint


class TorchBase(nn.Module):
    def __init__(self, vocab_size, width, layers, dropout_rate=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        # With dropout, the index of the linear layer differs.
        self.body = nn.Sequential(*[nn.Dropout(dropout_rate)] * bool(dropout_rate), nn.Linear(width, width))

    def mix(self, x):
        return x.cumsum(1).tanh()

    def forward(self, tokens):
        return self.head(self.mix(self.body(self.embedding(tokens))))


class TorchFeatures(TorchBase):
    """Tied, complex, frozen, unused and lazy parameters, buffers, checkpointing and a chunk size."""

    def __init__(self, width, **kwargs):
        super().__init__(width=width, **kwargs)
        self.head.weight = self.embedding.weight
        self.rotation = nn.Parameter(torch.randn(width, dtype=torch.complex64))
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.unused, self.lazy = nn.Parameter(torch.ones(3)), nn.LazyLinear(width)
        self.register_buffer("offsets", torch.randint(-100_000, 100_000, (width,)))
        self.register_buffer("mask", torch.full((64, 64), -torch.inf).triu(1))

    def mix(self, x):
        x = x.unflatten(1, (-1, 8)).flatten(1, 2)
        x = (x * self.rotation).sin().real * self.frozen + self.offsets / 100_000
        x = checkpoint(self.lazy, x, use_reentrant=False).tanh()
        return self.mask[: x.shape[1], : x.shape[1]].softmax(-1) @ x


class NnxFeatures(nnx.Module):
    """A shared layer, a random constant, scanned layers, and a constructor that needs a concrete value."""

    def __init__(self, vocab_size, width, layers, rngs, dropout_rate=0.0, dtype=jnp.float32):
        self.embedding = nnx.Embed(vocab_size, width, dtype=dtype, rngs=rngs)
        self.first = self.second = nnx.Linear(width, width, use_bias=False, dtype=dtype, rngs=rngs)
        self.projection = nnx.Variable(jax.random.normal(rngs.params(), (width,)))
        keys = jax.random.split(rngs.params(), layers)
        self.stack = nnx.vmap(lambda key: nnx.Linear(width, width, rngs=nnx.Rngs(key)))(keys)
        self.dropout, self.gain = nnx.Dropout(dropout_rate, rngs=rngs), float(jnp.sqrt(width))

    def __call__(self, tokens):
        x = self.second(jnp.tanh(self.first(self.embedding(tokens)).cumsum(1))) * self.projection[...]
        x = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            self.dropout(x), self.stack
        )
        return self.embedding.attend(x) * self.gain


class EquinoxFeatures(eqx.Module):
    """A random integer constant, a complex parameter, and a function among the leaves."""

    embedding: eqx.nn.Embedding
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    permutation: jax.Array
    rotation: jax.Array

    def __init__(self, vocab_size, width, layers, key, dropout_rate=0.0, dtype=jnp.float32):
        keys = jax.random.split(key, 4)
        self.embedding = eqx.nn.Embedding(vocab_size, width, dtype=dtype, key=keys[0])
        self.mlp = eqx.nn.MLP(width, vocab_size, width, layers, jnp.tanh, dtype=dtype, key=keys[1])
        self.dropout = eqx.nn.Dropout(dropout_rate)
        self.permutation = jax.random.permutation(keys[2], width)
        self.rotation = jax.random.normal(keys[3], (width,), jnp.complex64)

    def __call__(self, tokens, key=None):
        x = jax.vmap(self.embedding)(tokens).cumsum(0)[:, self.permutation]
        return jax.vmap(self.mlp)(self.dropout(jnp.exp(1j * x * self.rotation / 8).real, key=key))
