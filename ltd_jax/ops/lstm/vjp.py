"""Joins an implementation's two loops into a differentiable recurrence.

An implementation is a module with two functions:

- `run_forward(input_projection, recurrent_kernel, bias)` returns the hidden states, then the residuals:
  each step's gates (or their preactivations) and the cell state at its start.
- `run_backward(recurrent_kernel, gates, cells, d_hiddens)` returns the gradient of the preactivations.

The weight gradients are computed here, after the backward loop, which thus has one product per step.
"""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp

from ltd_jax.ops.dense import flatten_rows, multiply_transposed, sum_first_axis
from ltd_jax.ops.lstm.shapes import Bias, GateSequence, RecurrentKernel, StateSequence

Residuals = tuple[RecurrentKernel, StateSequence, GateSequence, StateSequence]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_recurrence(
    implementation: ModuleType, input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias
) -> StateSequence:
    """Compute the hidden states with the loops of `implementation`."""
    return _run_forward(implementation, input_projection, recurrent_kernel, bias)[0]


def _run_forward(
    implementation: ModuleType, input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias
) -> tuple[StateSequence, Residuals]:
    hiddens, gates, cells = implementation.run_forward(input_projection, recurrent_kernel, bias)
    return hiddens, (recurrent_kernel, hiddens, gates, cells)


def _run_backward(
    implementation: ModuleType, residuals: Residuals, d_hiddens: StateSequence
) -> tuple[GateSequence, RecurrentKernel, Bias]:
    recurrent_kernel, hiddens, gates, cells = residuals
    d_preactivations = implementation.run_backward(recurrent_kernel, gates, cells, d_hiddens)
    previous_hiddens = jnp.pad(hiddens[:-1], ((1, 0), (0, 0), (0, 0)))
    d_rows = flatten_rows(d_preactivations)
    d_recurrent_kernel = multiply_transposed(flatten_rows(previous_hiddens), d_rows)
    return d_preactivations, d_recurrent_kernel, sum_first_axis(d_rows)


run_recurrence.defvjp(_run_forward, _run_backward)
