"""The MLP in plain JAX, for any device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.ops.dense import project
from ltd_jax.ops.mlp.shapes import DownKernel, UpKernel


def relu_mlp(x: Float[Array, "*rows width"], up: UpKernel, down: DownKernel) -> Float[Array, "*rows width"]:
    return project(_relu(project(x, up)), down)


@jax.custom_jvp
def _relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """ReLU whose gradient needs only its output, so that its input is never stored."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda tangent, output, _: jnp.where(output > 0, tangent, 0))
