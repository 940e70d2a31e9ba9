"""The selective scan as a Hopper kernel, with its state in shared memory.

A thread block computes one sequence, and each of its threads one channel. The forward pass stores a
checkpoint of the state at the start of each chunk of time steps. The backward pass recomputes a chunk for one
state index at a time, so that its states fit in registers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ltd_jax.ops.hopper import tiles
from ltd_jax.ops.hopper.tiles import Ref
from ltd_jax.ops.selective_scan.chunked import compose_updates
from ltd_jax.ops.selective_scan.shapes import HOPPER_CHANNELS_PER_BLOCK as THREAD_COUNT
from ltd_jax.ops.selective_scan.shapes import Channels, DecayRates, Selection, State

_CHUNK_SIZE = 8
# Sums over channels go through shared memory, this many at once. Eight threads read each, from 32 banks.
_REDUCTION_ROWS = 64
_REDUCTION_LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((16, 32), (4, 32), (4,))), (-5,), (-3, -2), -1)
# With too few blocks to occupy the GPU, a long sequence is split into segments that are scanned in parallel.
_MIN_BLOCK_COUNT = 256
_SEGMENT_LENGTH = 64

ThreadValues = Float[Array, " thread"]
ChunkValues = list[ThreadValues]  # One per step of a chunk.
PackedSelection = Float[Array, "batch chunk state*2*step"]
Checkpoints = Float[Array, "batch chunk+1 state inner"]
Residuals = tuple[Channels, Channels, DecayRates, PackedSelection, Checkpoints]


def fused_scan(x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection) -> Channels:
    """Compute the selective scan, with an output of the dtype of `x`."""
    batch_size, seq_len, channel_count = x.shape
    if seq_len < 4 * _SEGMENT_LENGTH or batch_size * channel_count // THREAD_COUNT >= _MIN_BLOCK_COUNT:
        return _scan_segments(1, x, delta, a, b, c)
    x, delta, b, c = (
        _split_time_axis(sequence, _SEGMENT_LENGTH).reshape(-1, _SEGMENT_LENGTH, sequence.shape[-1])
        for sequence in (x, delta, b, c)
    )
    y = _scan_segments(len(x) // batch_size, x, delta, a, b, c)
    return y.reshape(batch_size, -1, channel_count)[:, :seq_len]


def _split_time_axis(sequence: Float[Array, "batch time n"], size: int) -> Float[Array, "batch part size n"]:
    batch_size, seq_len, feature_count = sequence.shape
    padded = jnp.pad(sequence, ((0, 0), (0, -seq_len % size), (0, 0)))
    return padded.reshape(batch_size, -1, size, feature_count)


def _pack_selection(b: Selection, c: Selection) -> PackedSelection:
    """Lay out, for each chunk and state index, the chunk's `b` followed by its `c`."""
    chunks = [_split_time_axis(b, _CHUNK_SIZE), _split_time_axis(c, _CHUNK_SIZE)]
    packed = jnp.concatenate(chunks, axis=2).astype(jnp.float32)
    return packed.mT.reshape(*packed.shape[:2], -1)


def _unpack_selection(packed: PackedSelection, seq_len: int) -> tuple[Selection, Selection]:
    stacked = packed.reshape(*packed.shape[:2], -1, 2, _CHUNK_SIZE).transpose(3, 0, 1, 4, 2)
    b, c = stacked.reshape(2, len(packed), -1, stacked.shape[-1])[:, :, :seq_len]
    return b, c


def _compute_boundary_states(
    segment_count: int, delta: Channels, a: DecayRates, inputs: Channels, selection: Selection, reverse: bool
) -> State:
    """Compute each segment's initial state or, if `reverse`, the gradient of its final state."""
    if segment_count == 1:
        return jnp.zeros((len(delta), *a.shape))
    elapsed = jnp.cumsum(delta, axis=1)
    time_to_boundary = elapsed if reverse else elapsed[:, -1:] - elapsed
    step_decays = jnp.exp(time_to_boundary[:, :, None] * a[None, None])
    increments = (step_decays * inputs[:, :, None] * selection[..., None]).sum(1)
    decays = jnp.exp(elapsed[:, -1:] * a[None])
    updates = tuple(array.reshape(-1, segment_count, *a.shape) for array in (decays, increments))
    final_states = jax.lax.associative_scan(compose_updates, updates, reverse, axis=1)[1]
    shift = (-1, 1, 0) if reverse else (1, -1, 0)
    return jax.lax.pad(final_states, 0.0, [(0, 0, 0), shift, (0, 0, 0), (0, 0, 0)]).reshape(increments.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan_segments(
    segment_count: int, x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection
) -> Channels:
    """Scan a batch in which each sequence spans `segment_count` consecutive rows."""
    return _run_forward(segment_count, x, delta, a, b, c)[0]


@partial(jax.jit, static_argnums=0)
def _run_forward(
    segment_count: int, x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection
) -> tuple[Channels, Residuals]:
    packed = _pack_selection(b, c)
    initial_state = _compute_boundary_states(segment_count, delta, a, delta * x, b, reverse=False)
    checkpoints_type = jax.ShapeDtypeStruct((len(x), packed.shape[1] + 1, *a.shape), jnp.float32)
    state_type = plgpu.SMEM((len(a), THREAD_COUNT), jnp.float32)
    scratch_types = [plgpu.SMEM(packed.shape[2:], jnp.float32), state_type, state_type]
    kernel = _create_kernel(_run_block_forward, [x, checkpoints_type], scratch_types)
    y, checkpoints = kernel(x, delta, a, packed, initial_state)
    return y, (x, delta, a, packed, checkpoints)


@partial(jax.jit, static_argnums=0)
def _run_backward(
    segment_count: int, residuals: Residuals, d_y: Channels
) -> tuple[Channels, Channels, DecayRates, Selection, Selection]:
    x, delta, a, packed, _ = residuals
    batch_size, seq_len, channel_count = x.shape
    _, c = _unpack_selection(packed, seq_len)
    d_final_state = _compute_boundary_states(segment_count, delta, a, d_y, c, reverse=True)
    d_packed_shape = (batch_size, channel_count // THREAD_COUNT, *packed.shape[1:])  # One term per block.
    output_types = [x, delta, d_final_state, jax.ShapeDtypeStruct(d_packed_shape, jnp.float32)]
    scratch_types = [
        *[plgpu.SMEM(packed.shape[2:], jnp.float32)] * 2,
        *[plgpu.SMEM((len(a), THREAD_COUNT), jnp.float32)] * 4,
        plgpu.SMEM((_REDUCTION_ROWS, THREAD_COUNT), jnp.float32),
    ]
    kernel = _create_kernel(_run_block_backward, output_types, scratch_types)
    d_x, d_delta, d_a, d_packed = kernel(*residuals, d_y, d_final_state)
    return d_x, d_delta, d_a.sum(axis=0), *_unpack_selection(d_packed.sum(axis=1), seq_len)


_scan_segments.defvjp(_run_forward, _run_backward)


def _create_kernel(
    body: Callable[..., None], output_types: list[Any], scratch_types: list[Any]
) -> Callable[..., Any]:
    batch_size, _, channel_count = output_types[0].shape
    grid = {"sequence": batch_size, "block": channel_count // THREAD_COUNT}
    # Threads share only the selection and reduction buffers, and commit_smem is the barrier around those.
    return tiles.create_kernel(body, output_types, scratch_types, grid, auto_barriers=False)


def _get_block_indices() -> tuple[Array, Any]:
    """This block's sequence index and slice of channels."""
    return jax.lax.axis_index("sequence"), pl.ds(jax.lax.axis_index("block") * THREAD_COUNT, THREAD_COUNT)


def _load_rows(ref: Ref) -> Float[Array, "*rows thread"]:
    """Load `ref` so that each thread holds its own channel of every row."""
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1)).astype(jnp.float32)


def _copy_rows(source: Ref, destination: Ref) -> None:
    destination[...] = _load_rows(source)


def _load_chunk(ref: Ref, chunk: Array) -> ChunkValues:
    """Steps past the end load as zero, which leaves the state unchanged."""
    sequence, channels = _get_block_indices()
    time_indices, last_index = [chunk * _CHUNK_SIZE + step for step in range(_CHUNK_SIZE)], ref.shape[1] - 1
    return [
        _load_rows(ref.at[sequence, jax.lax.min(index, last_index), channels])
        * (index <= last_index).astype(jnp.float32)
        for index in time_indices
    ]


def _store_chunk(ref: Ref, chunk: Array, chunk_values: ChunkValues) -> None:
    sequence, channels = _get_block_indices()
    for step, values in enumerate(chunk_values):

        @pl.when(chunk * _CHUNK_SIZE + step < ref.shape[1])
        def _(step: int = step, values: ThreadValues = values) -> None:
            ref[sequence, chunk * _CHUNK_SIZE + step, channels] = values.astype(ref.dtype)


def _stage_selection(source: Ref, selection: Ref) -> None:
    """Copy a chunk's packed `b` and `c` to the buffer `selection`, which every thread reads."""
    values = _load_rows(source)
    plgpu.commit_smem()
    selection[...] = values
    plgpu.commit_smem()


def _load_selection(selection: Ref, state_index: Array) -> tuple[list[Array], list[Array]]:
    """The scalars `b` and `c` of each step of the staged chunk."""
    scalars = [selection[state_index * 2 * _CHUNK_SIZE + offset] for offset in range(2 * _CHUNK_SIZE)]
    return scalars[:_CHUNK_SIZE], scalars[_CHUNK_SIZE:]


def _scan_chunk(
    state: ThreadValues, rate: ThreadValues, deltas: ChunkValues, scaled_xs: ChunkValues, b: list[Array]
) -> tuple[ChunkValues, list[ThreadValues]]:
    """Compute each step's decay, and the states: the initial `state`, then the one after each step."""
    base2_rate = rate * math.log2(math.e)
    decays, states = [jnp.exp2(delta * base2_rate) for delta in deltas], [state]
    for step in range(_CHUNK_SIZE):
        states.append(decays[step] * states[-1] + scaled_xs[step] * b[step])
    return decays, states


def _create_zeros(shape: tuple[int, ...] = (THREAD_COUNT,)) -> Float[Array, "*rows thread"]:
    return plgpu.layout_cast(jnp.zeros(shape), plgpu.Layout.WG_STRIDED(shape, vec_size=1))


def _run_block_forward(*refs: Ref) -> None:
    x, delta, a, packed, initial_state = refs[:5]  # Inputs.
    y, checkpoints = refs[5:7]  # Outputs.
    selection, rates, state = refs[7:]  # Shared memory.
    sequence, channels = _get_block_indices()
    _copy_rows(a.at[:, channels], rates)
    _copy_rows(initial_state.at[sequence, :, channels], state)
    _copy_rows(state, checkpoints.at[sequence, 0, :, channels])

    @pl.loop(0, packed.shape[1])
    def _(chunk: Array) -> None:
        deltas = _load_chunk(delta, chunk)
        scaled_xs = [delta * x for delta, x in zip(deltas, _load_chunk(x, chunk), strict=True)]
        _stage_selection(packed.at[sequence, chunk], selection)

        def add_state_index(index: Array, ys: ChunkValues) -> ChunkValues:
            b, c = _load_selection(selection, index)
            start_state, rate = _load_rows(state.at[index]), _load_rows(rates.at[index])
            _, states = _scan_chunk(start_state, rate, deltas, scaled_xs, b)
            state[index] = checkpoints[sequence, chunk + 1, index, channels] = states[-1]
            return [ys[step] + states[step + 1] * c[step] for step in range(_CHUNK_SIZE)]

        ys = jax.lax.fori_loop(0, a.shape[0], add_state_index, [_create_zeros()] * _CHUNK_SIZE)
        _store_chunk(y, chunk, ys)


def _run_block_backward(*refs: Ref) -> None:
    x, delta, a, packed, checkpoints, d_y, d_final_state = refs[:7]  # Inputs.
    d_x, d_delta, d_a, d_packed = refs[7:11]  # Outputs.
    selection, d_selection, rates, state, d_state, d_rates, reduction_terms = refs[11:]  # Shared memory.
    sequence, channels = _get_block_indices()
    chunk_count, indices_per_reduction = packed.shape[1], _REDUCTION_ROWS // (2 * _CHUNK_SIZE)
    _copy_rows(a.at[:, channels], rates)
    _copy_rows(d_final_state.at[sequence, :, channels], d_state)
    d_rates[...] = _create_zeros(d_rates.shape)

    @pl.loop(0, chunk_count)
    def _(iteration: Array) -> None:
        chunk = chunk_count - 1 - iteration
        xs, deltas, d_ys = (_load_chunk(ref, chunk) for ref in (x, delta, d_y))
        scaled_xs = [delta * x for delta, x in zip(deltas, xs, strict=True)]
        _copy_rows(checkpoints.at[sequence, chunk, :, channels], state)
        _stage_selection(packed.at[sequence, chunk], selection)

        def add_state_index(
            index: Array, sums: tuple[ChunkValues, ChunkValues]
        ) -> tuple[ChunkValues, ChunkValues]:
            d_scaled_xs, d_deltas = list(sums[0]), list(sums[1])
            b, c = _load_selection(selection, index)
            rate = _load_rows(rates.at[index])
            first_row = jax.lax.rem(index, indices_per_reduction) * 2 * _CHUNK_SIZE
            decays, states = _scan_chunk(_load_rows(state.at[index]), rate, deltas, scaled_xs, b)
            d_step_state, d_rate = _load_rows(d_state.at[index]), _load_rows(d_rates.at[index])
            for step in reversed(range(_CHUNK_SIZE)):
                d_step_state += d_ys[step] * c[step]
                reduction_terms[first_row + step] = d_step_state * scaled_xs[step]  # Of d_b.
                reduction_terms[first_row + _CHUNK_SIZE + step] = d_ys[step] * states[step + 1]  # Of d_c.
                d_scaled_xs[step] += d_step_state * b[step]
                d_step_state *= decays[step]
                d_exponent = d_step_state * states[step]
                d_deltas[step] += d_exponent * rate
                d_rate += d_exponent * deltas[step]
            d_state[index], d_rates[index] = d_step_state, d_rate

            @pl.when(jax.lax.rem(index, indices_per_reduction) == indices_per_reduction - 1)
            def _() -> None:
                plgpu.commit_smem()
                totals = plgpu.load(reduction_terms, layout=_REDUCTION_LAYOUT, optimized=False).sum(axis=1)
                start = jax.lax.div(index, indices_per_reduction) * _REDUCTION_ROWS
                d_selection[pl.ds(start, _REDUCTION_ROWS)] = totals
                plgpu.commit_smem()

            return d_scaled_xs, d_deltas

        zeros, steps = [_create_zeros()] * _CHUNK_SIZE, range(_CHUNK_SIZE)
        d_scaled_xs, d_deltas = jax.lax.fori_loop(0, a.shape[0], add_state_index, (zeros, zeros))
        _copy_rows(d_selection, d_packed.at[sequence, jax.lax.axis_index("block"), chunk])
        _store_chunk(d_x, chunk, [d_scaled_xs[step] * deltas[step] for step in steps])
        _store_chunk(d_delta, chunk, [d_deltas[step] + d_scaled_xs[step] * xs[step] for step in steps])

    _copy_rows(d_rates, d_a.at[sequence, :, channels])
