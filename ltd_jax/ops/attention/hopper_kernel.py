"""Causal softmax attention over short sequences, as a Hopper kernel.

A thread block holds a few heads of one sequence in shared memory. The only residuals are the inputs: a row of
scores fits in registers, so the backward pass recomputes it.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ltd_jax.ops.attention.shapes import HOPPER_LENGTH_MULTIPLE, Activations, PackedQkv
from ltd_jax.ops.hopper import tiles
from ltd_jax.ops.hopper.tiles import TILE_ROWS, Ref, multiply_tiles, transpose_ref

Scores = Float[Array, "query key"]


def fused_attention(qkv: PackedQkv, head_count: int) -> Activations:
    """Apply causal attention to bfloat16 `qkv`, and concatenate the outputs of the `head_count` heads."""
    seq_len = qkv.shape[1]
    padded = jnp.pad(qkv, ((0, 0), (0, -seq_len % HOPPER_LENGTH_MULTIPLE), (0, 0)))
    return _attend_padded(padded, head_count)[:, :seq_len]


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _attend_padded(qkv: PackedQkv, head_count: int) -> Activations:
    return _run_forward(qkv, head_count)[0]


@partial(jax.jit, static_argnums=1)
def _run_forward(qkv: PackedQkv, head_count: int) -> tuple[Activations, PackedQkv]:
    return _map_heads(_run_head_forward, head_count, [qkv], output_count=1), qkv


@partial(jax.jit, static_argnums=0)
def _run_backward(head_count: int, qkv: PackedQkv, d_output: Activations) -> tuple[PackedQkv]:
    return (_map_heads(_run_head_backward, head_count, [qkv, d_output], output_count=3),)


_attend_padded.defvjp(_run_forward, _run_backward)


def _map_heads(
    run_head: Callable[..., None], head_count: int, inputs: list[Array], output_count: int
) -> Float[Array, "batch time output_count*width"]:
    """Call `run_head` with each head's [time, head_dim] buffers: query, key, value, then any second input.

    `run_head` overwrites the first `output_count` buffers with its results.
    """
    batch_size, seq_len, width = *inputs[0].shape[:2], inputs[0].shape[2] // 3
    head_dim = width // head_count
    row_count, column_count = seq_len + -seq_len % TILE_ROWS, max(head_dim, 64)
    buffer_count = 2 + len(inputs)

    def run_block(*refs: Ref) -> None:
        *input_refs, output_ref, load_barrier = refs[:-buffer_count]
        buffers = refs[-buffer_count:]
        sequence, block = jax.lax.axis_index("sequence"), jax.lax.axis_index("block")

        def slice_matrix(ref: Ref, index: int) -> Ref:
            # Rows past seq_len load as zeros and are not stored. Pallas allows an out-of-bounds slice only
            # if its start is dynamic, hence `0 * block`.
            rows = pl.ds(0 * block, row_count)
            return ref.at[sequence, rows, pl.ds(index * width + block * column_count, column_count)]

        for index, buffer in enumerate(buffers):
            plgpu.copy_gmem_to_smem(slice_matrix(input_refs[index // 3], index % 3), buffer, load_barrier)
        plgpu.barrier_wait(load_barrier)

        def slice_head(buffer: Ref, head: Array) -> Ref:
            return buffer.at[:, pl.ds(pl.multiple_of(head * head_dim, head_dim), head_dim)]

        @pl.loop(0, column_count // head_dim)
        def _(head: Array) -> None:
            run_head(*(slice_head(buffer, head) for buffer in buffers))

        plgpu.commit_smem()
        for index, buffer in enumerate(buffers[:output_count]):
            plgpu.copy_smem_to_gmem(buffer, slice_matrix(output_ref, index))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    buffer_type = tiles.create_smem_buffer((row_count, column_count), head_dim)
    scratch_types = [plgpu.Barrier(num_arrivals=buffer_count), *[buffer_type] * buffer_count]
    output_type = jax.ShapeDtypeStruct((batch_size, seq_len, output_count * width), inputs[0].dtype)
    grid = {"sequence": batch_size, "block": width // column_count}
    return tiles.create_kernel(run_block, [output_type], scratch_types, grid)(*inputs)[0]


def _broadcast_over_keys(values: Float[Array, " query"], scores: Scores) -> Scores:
    return tiles.broadcast_vector(values, scores.shape, axis=0)


def _compute_weights(query: Ref, key: Ref, start: int) -> Scores:
    """Compute the softmax weights of the tile of queries at `start`, on the keys up to that tile's end."""
    stop = start + TILE_ROWS
    scores = multiply_tiles(query.at[start:stop], transpose_ref(key.at[:stop]))
    row, column = (
        plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
    )
    scale = math.log2(math.e) / math.sqrt(key.shape[1])
    scores = jnp.where(column <= row + start, scores * scale, -jnp.inf)
    weights = jnp.exp2(scores - _broadcast_over_keys(scores.max(axis=1), scores))
    return weights * _broadcast_over_keys(1 / weights.sum(axis=1), weights)


def _run_head_forward(query: Ref, key: Ref, value: Ref) -> None:
    """Overwrite `query` with the output."""
    for start in range(0, query.shape[0], TILE_ROWS):
        stop = start + TILE_ROWS
        output = multiply_tiles(_compute_weights(query, key, start).astype(value.dtype), value.at[:stop])
        query[start:stop] = output.astype(query.dtype)


def _run_head_backward(query: Ref, key: Ref, value: Ref, d_output: Ref) -> None:
    """Overwrite `query`, `key` and `value` with their gradients."""
    (row_count, head_dim), dtype = query.shape, query.dtype
    spans = [(start, start + TILE_ROWS) for start in range(0, row_count, TILE_ROWS)]

    def compute_gradients(weights_ref: Ref, d_scores_ref: Ref) -> None:
        d_queries = []
        for start, stop in spans:
            weights = _compute_weights(query, key, start)
            d_weights = multiply_tiles(d_output.at[start:stop], transpose_ref(value.at[:stop]))
            mean_d_weights = _broadcast_over_keys((weights * d_weights).sum(axis=1), weights)
            d_scores = (weights * (d_weights - mean_d_weights) * head_dim**-0.5).astype(dtype)
            weights_ref[start:stop, :stop] = weights.astype(dtype)
            d_scores_ref[start:stop, :stop] = d_scores
            d_queries.append(multiply_tiles(d_scores, key.at[:stop]).astype(dtype))
        plgpu.commit_smem()
        for start, stop in spans:
            for destination, left, right in [(key, d_scores_ref, query), (value, weights_ref, d_output)]:
                transposed_left = transpose_ref(left.at[start:, start:stop])
                destination[start:stop] = multiply_tiles(transposed_left, right.at[start:]).astype(dtype)
        for (start, stop), d_query in zip(spans, d_queries, strict=True):
            query[start:stop] = d_query

    scores_type = tiles.create_smem_buffer((row_count, row_count), head_dim)
    pl.run_scoped(compute_gradients, scores_type, scores_type)
