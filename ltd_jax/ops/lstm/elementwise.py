"""The elementwise arithmetic of one LSTM step, which every fast path shares."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ltd_jax.ops.lstm.shapes import Gates

Units = Float[Array, "row column"]
PackedGates = Float[Array, "_ _"]  # Four `Units`, one per gate, concatenated along `axis`.

_ACTIVATION_SCALES = (0.5, 0.5, 1.0, 0.5)


def _apply_activation(preactivations: PackedGates, scale: Float[ArrayLike, "..."]) -> PackedGates:
    """Compute the sigmoid if `scale` is 0.5, and tanh if it is 1. On a GPU, tanh is one instruction."""
    return jnp.tanh(preactivations * scale) * scale + (1 - scale)


def split_gates(packed: PackedGates, axis: int) -> list[Units]:
    """Split `packed` in four along `axis`. Pallas cannot lower `jnp.split`."""
    size = packed.shape[axis] // 4
    return [
        packed[:, start : start + size] if axis else packed[start : start + size]
        for start in range(0, 4 * size, size)
    ]


def compute_gates(preactivations: PackedGates, axis: int) -> list[Units]:
    """Split `preactivations` along `axis`, and apply each gate's activation."""
    parts = split_gates(preactivations, axis)
    return [_apply_activation(part, scale) for part, scale in zip(parts, _ACTIVATION_SCALES, strict=True)]


def compute_packed_gates(preactivations: Gates) -> Gates:
    """Apply all four activations in one pass, which XLA:CPU runs twice as fast as `compute_gates`."""
    scales = np.repeat(np.array([_ACTIVATION_SCALES], np.float32), preactivations.shape[1] // 4, axis=1)
    return _apply_activation(preactivations, scales)


def step_forward(gates: Sequence[Units], cell: Units) -> tuple[Units, Units]:
    """Compute the next hidden state and the next cell state."""
    input_gate, forget_gate, candidate, output_gate = gates
    next_cell = forget_gate * cell + input_gate * candidate
    return output_gate * jnp.tanh(next_cell), next_cell


def compute_derivatives(gates: Sequence[Units], cell: Units) -> list[Units]:
    """Compute the partial derivatives of `step_forward`.

    Returns:
        Those of the next cell with respect to the first three preactivations and to `cell`, then those of
        the hidden state with respect to the output gate's preactivation and to the next cell.
    """
    input_gate, forget_gate, candidate, output_gate = gates
    tanh_cell = jnp.tanh(forget_gate * cell + input_gate * candidate)
    return [
        candidate * input_gate * (1 - input_gate),
        cell * forget_gate * (1 - forget_gate),
        input_gate * (1 - candidate * candidate),
        forget_gate,
        tanh_cell * output_gate * (1 - output_gate),
        output_gate * (1 - tanh_cell * tanh_cell),
    ]


def step_backward(
    derivatives: Sequence[Units], axis: int, d_hidden: Units, d_next_cell: Units
) -> tuple[PackedGates, Units]:
    """Backpropagate one step to the preactivations, concatenated along `axis`, and to the previous cell."""
    *wrt_cell_gates, wrt_cell, wrt_output_gate, wrt_next_cell = derivatives
    d_next_cell = d_next_cell + d_hidden * wrt_next_cell
    d_cell_gates = [d_next_cell * derivative for derivative in wrt_cell_gates]
    return jnp.concatenate([*d_cell_gates, d_hidden * wrt_output_gate], axis), d_next_cell * wrt_cell
