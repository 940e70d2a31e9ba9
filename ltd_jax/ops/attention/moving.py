"""Causal attention whose scores depend on the previous query's attention weights, in plain JAX.

The `matrix` axis merges the batch and the heads.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ltd_jax.ops.attention.shapes import QUERY_BLOCK_SIZE, Heads, MoveScores

Weights = Float[Array, "time matrix"]  # The matrix axis is last, so that each step works on long rows.
Block = tuple[Float[Array, "query matrix head_dim"], Float[Array, "query matrix 3"], Int[Array, " query"]]


def moving_attention(query: Heads, key: Heads, value: Heads, move_scores: MoveScores) -> Heads:
    """Causal softmax attention with which a head can step along a sequence, at any distance.

    The score of key `k` is its dot product with the query, plus the three `move_scores` times the previous
    query's weights on the keys `k - 1`, `k` and `k + 1`.
    """
    batch_size, seq_len, head_count, head_dim = query.shape
    block_size = min(seq_len, QUERY_BLOCK_SIZE)
    key, value = (x.swapaxes(1, 2).reshape(-1, seq_len, head_dim) for x in (key, value))

    def split_blocks(x: Float[Array, "batch time heads n"]) -> Float[Array, "block query matrix n"]:
        x = jnp.pad(x, ((0, 0), (0, -seq_len % block_size), (0, 0), (0, 0)))
        return x.swapaxes(0, 1).reshape(-1, block_size, batch_size * head_count, x.shape[-1])

    def attend_block(carry: Weights, block: Block) -> tuple[Weights, Float[Array, "matrix query head_dim"]]:
        queries, block_move_scores, positions = block
        scores = jnp.einsum("qmd,mtd->qtm", queries, key, preferred_element_type=jnp.float32)
        scores = jnp.where(positions[:, None, None] >= jnp.arange(seq_len)[None, :, None], scores, -jnp.inf)
        step_inputs = scores, block_move_scores.mT[:, :, None].astype(jnp.float32)
        carry, weights = jax.lax.scan(_compute_next_weights, carry, step_inputs)
        return carry, weights.transpose(2, 0, 1).astype(value.dtype) @ value

    query_blocks = split_blocks(query / math.sqrt(head_dim))
    move_blocks = split_blocks(move_scores)
    position_blocks = jnp.arange(len(query_blocks) * block_size).reshape(-1, block_size)
    zero_weights = jnp.zeros_like(key[:, :, 0].T, jnp.float32)
    scan_body = attend_block if seq_len == block_size else jax.checkpoint(attend_block)
    output = jax.lax.scan(scan_body, zero_weights, (query_blocks, move_blocks, position_blocks))[1]
    return output.swapaxes(0, 1).reshape(batch_size, head_count, -1, head_dim)[:, :, :seq_len].swapaxes(1, 2)


def _compute_next_weights(
    previous: Weights, step_inputs: tuple[Weights, Float[Array, "3 1 matrix"]]
) -> tuple[Weights, Weights]:
    scores, (forward, stay, backward) = step_inputs
    padded = jnp.pad(previous, ((1, 1), (0, 0)))
    weights = jax.nn.softmax(scores + forward * padded[:-2] + stay * previous + backward * padded[2:], axis=0)
    return weights, weights
