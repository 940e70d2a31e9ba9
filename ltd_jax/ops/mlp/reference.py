"""The definition of the MLP."""

import jax

from ltd_jax.ops.mlp.shapes import DownKernel, Rows, UpKernel


def relu_mlp(x: Rows, up: UpKernel, down: DownKernel) -> Rows:
    return jax.nn.relu(x @ up) @ down
