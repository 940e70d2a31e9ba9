"""The LSTM's loops as Hopper kernels that keep the weights in shared memory. `vjp` describes their interface.

A thread block computes a few sequences. The tensor cores need 64 rows, so in registers the units are rows
and the sequences are columns. That spreads a batch over more blocks than the opposite layout would.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ltd_jax.ops.hopper import tiles
from ltd_jax.ops.hopper.tiles import Ref
from ltd_jax.ops.lstm import elementwise
from ltd_jax.ops.lstm.shapes import NARROW_SEQUENCES_PER_BLOCK as SEQUENCES_PER_BLOCK
from ltd_jax.ops.lstm.shapes import Bias, GateSequence, RecurrentKernel, StateSequence

_PIPELINE_DEPTH = 2

Units = Float[Array, "unit sequence"]
Carry = tuple[Units, Units]


@jax.jit
def run_forward(
    input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias
) -> tuple[StateSequence, GateSequence, StateSequence]:
    width = len(recurrent_kernel)

    def run_block(weights: Ref, bias: Ref, *sequences: Ref) -> None:
        bias_tile = tiles.load_vector(bias, (4 * width, SEQUENCES_PER_BLOCK), axis=0)

        def run_step(
            _: Any, input_ref: Ref, hidden_ref: Ref, preactivations_ref: Ref, cell_ref: Ref, carry: Carry
        ) -> Carry:
            recurrent_projection, cell = carry
            preactivations = recurrent_projection + bias_tile + _load_units(input_ref)
            gates = elementwise.compute_gates(preactivations, axis=0)
            hidden, next_cell = elementwise.step_forward(gates, cell)
            _store_units(hidden_ref, hidden)
            _store_units(preactivations_ref, preactivations)
            _store_units(cell_ref, cell)
            return _project_units(weights, hidden_ref), next_cell

        zero_carry = (
            tiles.create_zeros(4 * width, SEQUENCES_PER_BLOCK),
            tiles.create_zeros(width, SEQUENCES_PER_BLOCK),
        )
        _run_pipeline(run_step, sequences, zero_carry, input_count=1, reverse=False)

    states_type = jax.ShapeDtypeStruct((*input_projection.shape[:2], width), input_projection.dtype)
    output_types = [states_type, input_projection, states_type]
    return _launch_kernel(
        run_block, output_types, recurrent_kernel.T, bias[0].astype(jnp.float32), input_projection
    )


@jax.jit
def run_backward(
    recurrent_kernel: RecurrentKernel,
    preactivations: GateSequence,
    cells: StateSequence,
    d_hiddens: StateSequence,
) -> GateSequence:
    def run_block(weights: Ref, *sequences: Ref) -> None:
        def run_step(
            _: Any, preactivations_ref: Ref, cell_ref: Ref, d_output_ref: Ref, result_ref: Ref, carry: Carry
        ) -> Carry:
            d_hidden, d_cell = carry
            gates = elementwise.compute_gates(_load_units(preactivations_ref), axis=0)
            derivatives = elementwise.compute_derivatives(gates, _load_units(cell_ref))
            d_hidden = d_hidden + _load_units(d_output_ref)
            d_preactivations, d_cell = elementwise.step_backward(derivatives, 0, d_hidden, d_cell)
            _store_units(result_ref, d_preactivations)
            return _project_units(weights, result_ref), d_cell

        zeros = tiles.create_zeros(len(recurrent_kernel), SEQUENCES_PER_BLOCK)
        _run_pipeline(run_step, sequences, (zeros, zeros), input_count=3, reverse=True)

    return _launch_kernel(run_block, [preactivations], recurrent_kernel, preactivations, cells, d_hiddens)[0]


def _launch_kernel(
    body: Callable[..., None], output_types: list[Any], weights: Float[Array, "row column"], *inputs: Array
) -> Any:
    """Copy `weights` to shared memory, then call `body` with that copy, the inputs and the outputs."""

    def run_block(weights_gmem: Ref, *refs: Ref) -> None:
        *operands, weights_smem, load_barrier = refs
        plgpu.copy_gmem_to_smem(weights_gmem, weights_smem, load_barrier)
        plgpu.barrier_wait(load_barrier)
        body(weights_smem, *operands)

    scratch_types = [tiles.create_smem_buffer(weights.shape), plgpu.Barrier()]
    grid = {"block": output_types[0].shape[1] // SEQUENCES_PER_BLOCK}
    return tiles.create_kernel(run_block, output_types, scratch_types, grid)(weights, *inputs)


def _run_pipeline(
    run_step: Callable[..., Carry], sequences: tuple[Ref, ...], carry: Carry, input_count: int, reverse: bool
) -> None:
    """Call `run_step` with this block's slice of `sequences` at each time step.

    The first `input_count` sequences are prefetched, and the others are stored asynchronously.
    """
    seq_len, block = sequences[0].shape[0], jax.lax.axis_index("block")
    specs = [
        plgpu.BlockSpec(
            (None, SEQUENCES_PER_BLOCK, ref.shape[2]),
            lambda iteration: (seq_len - 1 - iteration if reverse else iteration, block, 0),
            transforms=tiles.create_swizzle_transforms(),
        )
        for ref in sequences
    ]
    plgpu.emit_pipeline(
        run_step,
        grid=(seq_len,),
        in_specs=specs[:input_count],
        out_specs=specs[input_count:],
        max_concurrent_steps=_PIPELINE_DEPTH,
        init_carry=carry,
    )(*sequences)


def _load_units(ref: Ref) -> Units:
    """Load the transpose of a [sequence, unit] buffer."""
    units = plgpu.load(tiles.transpose_ref(ref), layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(units, plgpu.Layout.WGMMA).astype(jnp.float32)


def _store_units(ref: Ref, units: Units) -> None:
    rounded = plgpu.layout_cast(units.astype(ref.dtype), plgpu.Layout.WGMMA)
    tiles.transpose_ref(ref)[...] = plgpu.layout_cast(rounded, plgpu.Layout.WGMMA_TRANSPOSED)


def _project_units(weights: Ref, ref: Ref) -> Units:
    """Multiply `weights` by the units that were just stored to `ref`."""
    plgpu.commit_smem()
    return tiles.multiply_tiles(weights, tiles.transpose_ref(ref))
