"""The LSTM's loops in plain JAX, for any device. `vjp` describes their interface.

The residuals are the activated gates, in float32. The Hopper kernels store the preactivations instead, for
which bfloat16 is precise enough.
"""

import jax
import jax.numpy as jnp

from ltd_jax.ops.dense import flatten_rows
from ltd_jax.ops.lstm import elementwise
from ltd_jax.ops.lstm.shapes import Bias, Gates, GateSequence, RecurrentKernel, State, StateSequence

Carry = tuple[State, State]


def run_forward(
    input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias
) -> tuple[StateSequence, GateSequence, StateSequence]:
    def run_step(carry: Carry, step_input: Gates) -> tuple[Carry, tuple[State, Gates, State]]:
        hidden, cell = carry
        preactivations = (hidden @ recurrent_kernel).astype(jnp.float32) + step_input + bias
        gates = elementwise.compute_packed_gates(preactivations)
        hidden, next_cell = elementwise.step_forward(elementwise.split_gates(gates, axis=1), cell)
        hidden = hidden.astype(step_input.dtype)
        return (hidden, next_cell), (hidden, gates, cell)

    return jax.lax.scan(run_step, _create_zero_carry(input_projection, recurrent_kernel), input_projection)[1]


def run_backward(
    recurrent_kernel: RecurrentKernel, gates: GateSequence, cells: StateSequence, d_hiddens: StateSequence
) -> GateSequence:
    transposed_kernel = recurrent_kernel.T

    # Inside the loop, XLA:CPU would not vectorize these.
    gate_rows = elementwise.split_gates(flatten_rows(gates), axis=1)
    derivative_rows = elementwise.compute_derivatives(gate_rows, flatten_rows(cells))
    derivatives = [rows.reshape(cells.shape) for rows in derivative_rows]

    def run_step(carry: Carry, step_inputs: tuple[list[State], State]) -> tuple[Carry, Gates]:
        (d_hidden, d_cell), (step_derivatives, d_output) = carry, step_inputs
        d_hidden = d_hidden.astype(jnp.float32) + d_output
        d_preactivations, d_cell = elementwise.step_backward(step_derivatives, 1, d_hidden, d_cell)
        d_preactivations = d_preactivations.astype(recurrent_kernel.dtype)
        return (d_preactivations @ transposed_kernel, d_cell), d_preactivations

    zero_carry = _create_zero_carry(gates, recurrent_kernel)
    return jax.lax.scan(run_step, zero_carry, (derivatives, d_hiddens), reverse=True)[1]


def _create_zero_carry(gates: GateSequence, recurrent_kernel: RecurrentKernel) -> Carry:
    # Under shard_map, a carry must vary over the same devices as the data. zeros_like preserves that.
    cell = jnp.zeros_like(gates[0, :, : len(recurrent_kernel)], jnp.float32)
    return cell.astype(recurrent_kernel.dtype), cell
