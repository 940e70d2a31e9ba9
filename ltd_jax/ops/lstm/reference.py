"""The definition of the LSTM recurrence."""

import jax
import jax.numpy as jnp

from ltd_jax.ops.lstm.shapes import Bias, Gates, GateSequence, RecurrentKernel, State, StateSequence


def lstm_scan(input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias) -> StateSequence:
    def run_step(carry: tuple[State, State], step_input: Gates) -> tuple[tuple[State, State], State]:
        hidden, cell = carry
        preactivations = step_input + hidden @ recurrent_kernel + bias
        input_gate, forget_gate, candidate, output_gate = jnp.split(preactivations, 4, axis=-1)
        cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros((input_projection.shape[1], len(recurrent_kernel)))
    return jax.lax.scan(run_step, (zeros, zeros), input_projection)[1]
