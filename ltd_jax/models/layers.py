"""The layers that the architectures share. Each returns its input's dtype."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ltd_jax.ops.dense import flatten_rows, project
from ltd_jax.ops.mlp import relu_mlp
from ltd_jax.ops.noise import sample_uniform
from ltd_jax.ops.norm import normalize_rows

Tokens = Int[Array, "batch time"]
Activations = Float[Array, "batch time width"]
Logits = Float[Array, "batch time vocab"]
DropoutRate = Float[Array, ""] | float | None


def dropout(module: nn.Module, x: Float[Array, "*shape"], rate: DropoutRate) -> Float[Array, "*shape"]:
    """Zero each element of `x` with probability `rate`, and divide the others by `1 - rate`.

    Args:
        module: The calling module, whose "dropout" RNG stream is used.
        x: The activations.
        rate: May be traced, unlike `nn.Dropout`'s. With None or a constant 0, no RNG is needed.
    """
    if rate is None or (isinstance(rate, int | float) and rate == 0):
        return x
    keep_mask = sample_uniform(module.make_rng("dropout"), x.shape) >= rate
    return jnp.where(keep_mask, x / (1 - rate), 0).astype(x.dtype)


def embed_tokens(
    table: Float[Array, "vocab features"], tokens: Int[Array, "*shape"], dtype: DTypeLike
) -> Float[Array, "*shape features"]:
    """Compute `table[tokens]` in `dtype` as a product, because the gradient of indexing is a scatter."""
    return project(jax.nn.one_hot(tokens, len(table), dtype=dtype), table)


def broadcast_like(
    vector: Float[Array, " features"], x: Float[Array, "*rows features"]
) -> Float[Array, "*rows features"]:
    """Convert `vector` to the dtype and the shape of `x`."""
    return jnp.broadcast_to(vector.astype(x.dtype), x.shape)


class Linear(nn.Module):
    """Like `nn.Dense`, with a faster gradient on a CPU and no bias by default."""

    features: int
    use_bias: bool = False
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows features"]:
        y = project(flatten_rows(x), self.param("kernel", self.kernel_init, (x.shape[-1], self.features)))
        if self.use_bias:
            y = y + broadcast_like(self.param("bias", self.bias_init, (self.features,)), y)
        return y.reshape(*x.shape[:-1], self.features)


class LinearKernel(nn.Module):
    """Returns the kernel that a `Linear` would have, for an operation that applies several at once."""

    @nn.compact
    def __call__(self, input_size: int, output_size: int) -> Float[Array, "inputs outputs"]:
        return self.param("kernel", nn.initializers.lecun_normal(), (input_size, output_size))


class Mlp(nn.Module):
    """A ReLU MLP with a hidden size of four times the width."""

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        width = x.shape[-1]
        up = LinearKernel(name="up")(width, 4 * width)
        down = LinearKernel(name="down")(4 * width, width)
        return relu_mlp(x, up, down)


class Norm(nn.Module):
    """LayerNorm without a bias if `subtract_mean`, and RMSNorm otherwise. Computes in float32."""

    subtract_mean: bool

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        gain = self.param("gain", nn.initializers.ones, x.shape[-1:])
        return normalize_rows(flatten_rows(x), gain[None], self.subtract_mean).reshape(x.shape)
