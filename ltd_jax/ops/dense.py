"""Matrix products and sums, in the forms that XLA:CPU runs fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.runtime import devices

Inputs = Float[Array, "row inputs"]
Outputs = Float[Array, "row outputs"]
Kernel = Float[Array, "inputs outputs"]


def flatten_rows(x: Float[Array, "*rows features"]) -> Float[Array, "row features"]:
    """Merge all axes of `x` but the last."""
    return x.reshape(-1, x.shape[-1])


def project(x: Float[Array, "*rows inputs"], kernel: Kernel) -> Float[Array, "*rows outputs"]:
    """Compute `x @ kernel` in the dtype of `x`."""
    multiply = _multiply_on_cpu if devices.is_cpu() else jnp.matmul
    return multiply(flatten_rows(x), kernel.astype(x.dtype)).reshape(*x.shape[:-1], -1)


def multiply_transposed(
    left: Float[Array, "*stack row m"], right: Float[Array, "*stack row n"]
) -> Float[Array, "*stack m n"]:
    """Compute `left.mT @ right`, the form of every weight gradient."""
    if devices.is_cpu():
        # XLA:CPU is twice as fast if the result's longer axis is last, and if a batched operand is
        # transposed beforehand. The barriers stop it from folding these transposes back into the product.
        if left.shape[-1] > right.shape[-1]:
            return jax.lax.optimization_barrier(multiply_transposed(right, left)).mT
        if left.ndim > 2:
            return jax.lax.optimization_barrier(left.mT) @ right
    return jnp.einsum("...rm,...rn->...mn", left, right)


@jax.custom_vjp
def _multiply_on_cpu(x: Inputs, kernel: Kernel) -> Outputs:
    return x @ kernel


def _run_forward(x: Inputs, kernel: Kernel) -> tuple[Outputs, tuple[Inputs, Kernel]]:
    return x @ kernel, (x, kernel)


def _run_backward(residuals: tuple[Inputs, Kernel], d_output: Outputs) -> tuple[Inputs, Kernel]:
    x, kernel = residuals
    return d_output @ kernel.T, multiply_transposed(x, d_output)


_multiply_on_cpu.defvjp(_run_forward, _run_backward)


def sum_last_axis(x: Float[Array, "*rows features"]) -> Float[Array, "*rows 1"]:
    """Compute `x.sum(axis=-1, keepdims=True)`."""
    if devices.is_cpu():
        # In XLA:CPU, a matrix-vector product is several times faster than a reduction.
        return (flatten_rows(x) @ jnp.ones(x.shape[-1], x.dtype)).reshape(*x.shape[:-1], 1)
    return x.sum(axis=-1, keepdims=True)


def sum_first_axis(x: Float[Array, "row features"]) -> Float[Array, "1 features"]:
    """Compute `x.sum(axis=0, keepdims=True)`."""
    if devices.is_cpu():
        return jnp.ones((1, len(x)), x.dtype) @ x
    return x.sum(axis=0, keepdims=True)
