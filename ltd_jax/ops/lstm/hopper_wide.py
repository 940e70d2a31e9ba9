"""The LSTM's loops as Hopper kernels, for weights that exceed shared memory. `vjp` describes their interface.

A cluster of thread blocks computes 64 sequences, and each block 64 of their units. After every step the
blocks synchronize, then stream the cluster's output and their own slice of the weights from the L2 cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ltd_jax.ops.hopper import tiles
from ltd_jax.ops.hopper.tiles import Ref, Tile
from ltd_jax.ops.lstm import elementwise
from ltd_jax.ops.lstm.shapes import WIDE_SEQUENCES_PER_CLUSTER as ROW_COUNT
from ltd_jax.ops.lstm.shapes import WIDE_UNITS_PER_BLOCK as UNIT_COUNT
from ltd_jax.ops.lstm.shapes import Bias, GateSequence, RecurrentKernel, StateSequence

_PIPELINE_BYTES = 160 << 10  # Of shared memory, for streaming.
# From this width, nine runs have more blocks than the GPU has multiprocessors, so two must fit on one.
_MIN_OVERSUBSCRIBED_WIDTH = 512
_OVERSUBSCRIBED_PIPELINE_BYTES = 64 << 10


@jax.jit
def run_forward(
    input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias
) -> tuple[StateSequence, GateSequence, StateSequence]:
    def split_by_block(matrix: Float[Array, "row 4*width"]) -> Float[Array, "block row 4*unit"]:
        by_gate = matrix.reshape(len(matrix), 4, -1, UNIT_COUNT)
        return by_gate.transpose(2, 0, 1, 3).reshape(-1, len(matrix), 4 * UNIT_COUNT)

    def run_step(
        recurrent_projection: Tile, cell: Tile, gates_ref: Ref, hidden_ref: Ref, cell_ref: Ref, bias: Ref
    ) -> Tile:
        block_bias = bias.at[jax.lax.axis_index("block"), 0]
        biased = recurrent_projection + tiles.load_vector(block_bias, recurrent_projection.shape, axis=1)
        stacked = jnp.concatenate(elementwise.split_gates(biased, axis=1))
        preactivations = stacked + gates_ref[...].astype(jnp.float32)
        gates_ref[...], cell_ref[...] = preactivations.astype(gates_ref.dtype), cell.astype(cell_ref.dtype)
        hidden, next_cell = elementwise.step_forward(elementwise.compute_gates(preactivations, axis=0), cell)
        hidden_ref[...] = hidden.astype(hidden_ref.dtype)
        return next_cell

    states_shape = (*input_projection.shape[:2], len(recurrent_kernel))
    states_type = jax.ShapeDtypeStruct(states_shape, input_projection.dtype)
    weights = split_by_block(recurrent_kernel), split_by_block(bias.astype(jnp.float32))
    preactivations, hiddens, cells = _launch_kernel(
        run_step, [input_projection], weights, [input_projection, states_type, states_type], reverse=False
    )
    return hiddens, preactivations, cells


@jax.jit
def run_backward(
    recurrent_kernel: RecurrentKernel,
    preactivations: GateSequence,
    cells: StateSequence,
    d_hiddens: StateSequence,
) -> GateSequence:
    def run_step(d_hidden: Tile, d_cell: Tile, gates_ref: Ref, cell_ref: Ref, d_output_ref: Ref) -> Tile:
        preactivations, cell, d_output = (
            ref[...].astype(jnp.float32) for ref in (gates_ref, cell_ref, d_output_ref)
        )
        derivatives = elementwise.compute_derivatives(elementwise.compute_gates(preactivations, axis=0), cell)
        d_preactivations, d_cell = elementwise.step_backward(derivatives, 0, d_hidden + d_output, d_cell)
        gates_ref[...] = d_preactivations.astype(gates_ref.dtype)
        return d_cell

    block_kernels = recurrent_kernel.reshape(-1, UNIT_COUNT, recurrent_kernel.shape[1]).mT
    inputs = [preactivations, cells, d_hiddens]
    return _launch_kernel(run_step, inputs, [block_kernels], [preactivations], reverse=True)[0]


def _launch_kernel(
    run_step: Callable[..., Tile],
    inputs: Sequence[Array],
    weights: Sequence[Array],
    output_types: Sequence[Any],
    reverse: bool,
) -> Sequence[Array]:
    """Run a recurrence over the time axis of `inputs`.

    Args:
        run_step: Takes the recurrent projection, the cell carry, three buffers and `weights[1:]`, and returns
            the next cell carry. The first buffer has the four gates stacked along its rows.
        inputs: Loaded into the buffers, in order, before each step.
        weights: The first is each block's matrix for the recurrent projection, whose operand is the second
            output (the hidden state) or, if `reverse`, the first (the gates' gradient).
        output_types: The outputs to which the buffers are stored, in order, after each step.
        reverse: Whether to start at the last time step.
    """
    seq_len, batch_size, width = *inputs[0].shape[:2], inputs[0].shape[2] // 4

    def get_time_index(iteration: Array | int) -> Array | int:
        return seq_len - 1 - iteration if reverse else iteration

    def run_block(input_refs: Sequence[Ref], weight_refs: Sequence[Ref], *refs: Ref) -> None:
        *output_refs, buffers, load_barrier, store_barrier = refs
        block = jax.lax.axis_index("block")
        rows = pl.ds(jax.lax.axis_index("cluster") * ROW_COUNT, ROW_COUNT)

        def pair_with_buffers(sequences: Sequence[Ref], iteration: Array | int) -> list[tuple[Ref, Ref]]:
            return [
                (
                    ref.at[
                        get_time_index(iteration), rows, pl.ds(gate * width + block * UNIT_COUNT, UNIT_COUNT)
                    ],
                    buffer.at[pl.ds(gate * ROW_COUNT, ROW_COUNT)],
                )
                for ref, buffer in zip(sequences, buffers, strict=False)
                for gate in range(ref.shape[2] // width)
            ]

        def prefetch_inputs(iteration: Array | int) -> None:
            for source, buffer in pair_with_buffers(input_refs, iteration):
                plgpu.copy_gmem_to_smem(source, buffer, load_barrier)

        def run_iteration(iteration: Array, carry: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
            plgpu.barrier_wait(load_barrier)
            cell_carry = run_step(*carry, *buffers, *weight_refs[1:])
            plgpu.commit_smem()
            for destination, buffer in pair_with_buffers(output_refs, iteration):
                plgpu.copy_smem_to_gmem(buffer, destination)
            plgpu.wait_smem_to_gmem(0)
            plgpu.barrier_arrive(store_barrier)
            pl.when(iteration + 1 < seq_len)(lambda: prefetch_inputs(iteration + 1))
            plgpu.barrier_wait(store_barrier)
            operand = output_refs[0 if reverse else 1].at[get_time_index(iteration), rows]
            return _multiply_streamed(operand, weight_refs[0].at[block], width), cell_carry

        prefetch_inputs(0)
        zero_projection = tiles.create_zeros(ROW_COUNT, weight_refs[0].shape[2])
        zero_cell = tiles.create_zeros(ROW_COUNT, UNIT_COUNT)
        jax.lax.fori_loop(0, seq_len, run_iteration, (zero_projection, zero_cell))

    scratch_types = [
        [tiles.create_smem_buffer((gate_count * ROW_COUNT, UNIT_COUNT)) for gate_count in (4, 1, 1)],
        plgpu.Barrier(num_arrivals=3 + len(inputs)),  # The first input takes four copies.
        plgpu.ClusterBarrier(collective_axes=("block",)),
    ]
    kernel = tiles.create_kernel(
        run_block,
        output_types,
        scratch_types,
        {"cluster": batch_size // ROW_COUNT},
        cluster=(width // UNIT_COUNT,),
        cluster_names=("block",),
    )
    return kernel(inputs, weights)


def _multiply_streamed(left: Ref, right: Ref, width: int) -> Tile:
    """Compute `left @ right` from global memory, pipelined over slices of the contracted axis."""
    contracted_size, column_count = right.shape
    slice_size = 32 if column_count > UNIT_COUNT else 64
    pipeline_bytes = _OVERSUBSCRIBED_PIPELINE_BYTES if width >= _MIN_OVERSUBSCRIBED_WIDTH else _PIPELINE_BYTES
    stage_count = pipeline_bytes // (2 * slice_size * (ROW_COUNT + column_count))
    transforms = tiles.create_swizzle_transforms(slice_size)

    def accumulate_product(accumulator: Ref) -> Tile:
        def add_slice(_: Any, left_slice: Ref, right_slice: Ref) -> None:
            plgpu.wgmma(accumulator, left_slice, right_slice)
            plgpu.wgmma_wait(0)

        specs = [
            plgpu.BlockSpec((ROW_COUNT, slice_size), lambda step: (0, step), transforms=transforms),
            plgpu.BlockSpec((slice_size, column_count), lambda step: (step, 0), transforms=transforms),
        ]
        plgpu.emit_pipeline(
            add_slice, grid=(contracted_size // slice_size,), in_specs=specs, max_concurrent_steps=stage_count
        )(left, right)
        return accumulator[...]

    return pl.run_scoped(accumulate_product, plgpu.ACC((ROW_COUNT, column_count), jnp.float32))
