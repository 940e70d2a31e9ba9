"""Softmax and stick-breaking attention in plain JAX, for any device.

The `matrix` axis merges the batch and the heads.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ltd_jax.ops.attention.shapes import QUERY_BLOCK_SIZE, BiasFunction, Distances, Heads
from ltd_jax.ops.dense import multiply_transposed, sum_last_axis

Matrices = Float[Array, "matrix time head_dim"]
QueryBlock = Float[Array, "matrix query head_dim"]
Weights = Float[Array, "matrix query time"]
Residuals = tuple[QueryBlock, Matrices, Matrices, Weights, Float[Array, "matrix query 1"], QueryBlock]

_einsum_float32 = partial(jnp.einsum, preferred_element_type=jnp.float32)


def causal_attention(query: Heads, key: Heads, value: Heads, bias: BiasFunction | None = None) -> Heads:
    """Causal softmax attention. `bias` is added to the scores, and gets no gradient."""
    return _map_query_blocks(partial(_attend_softmax, bias), query, key, value)


def stick_breaking_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    """Causal attention without a softmax (arXiv 2410.17980).

    From the nearest earlier key backward, each key takes the fraction sigmoid(score) of the remaining weight.
    """

    def attend_block(query: QueryBlock, key: Matrices, value: Matrices, distances: Distances) -> QueryBlock:
        scores = _einsum_float32("mqd,mtd->mqt", query, key)
        log_remainders = jnp.where(distances > 0, -jax.nn.softplus(scores), 0)
        log_weights = scores + jax.lax.cumsum(log_remainders, axis=2, reverse=True)
        return jnp.exp(jnp.where(distances > 0, log_weights, -jnp.inf)).astype(value.dtype) @ value

    return _map_query_blocks(attend_block, query, key, value)


def _map_query_blocks(
    attend_block: Callable[[QueryBlock, Matrices, Matrices, Distances], QueryBlock],
    query: Heads,
    key: Heads,
    value: Heads,
) -> Heads:
    """Scale the queries, and apply `attend_block` to each block of them."""
    batch_size, seq_len, head_count, head_dim = query.shape
    query, key, value = (
        x.swapaxes(1, 2).reshape(-1, seq_len, head_dim) for x in (query / math.sqrt(head_dim), key, value)
    )

    def attend_positions(block: QueryBlock, positions: Int[Array, " query"]) -> QueryBlock:
        return attend_block(block, key, value, positions[None, :, None] - jnp.arange(seq_len)[None, None, :])

    if seq_len <= QUERY_BLOCK_SIZE:
        output = attend_positions(query, jnp.arange(seq_len))
    else:
        query = jnp.pad(query, ((0, 0), (0, -seq_len % QUERY_BLOCK_SIZE), (0, 0)))
        # Padded queries get the last position, where every bias leaves at least one key unmasked.
        positions = jnp.arange(query.shape[1]).clip(max=seq_len - 1).reshape(-1, QUERY_BLOCK_SIZE)
        blocks = query.reshape(len(key), -1, QUERY_BLOCK_SIZE, head_dim).swapaxes(0, 1)
        output = jax.lax.map(jax.checkpoint(lambda inputs: attend_positions(*inputs)), (blocks, positions))
        output = output.swapaxes(0, 1).reshape(len(key), -1, head_dim)[:, :seq_len]
    return output.reshape(batch_size, head_count, seq_len, head_dim).swapaxes(1, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_softmax(
    bias: BiasFunction | None, query: QueryBlock, key: Matrices, value: Matrices, distances: Distances
) -> QueryBlock:
    return _run_forward(bias, query, key, value, distances)[0]


def _run_forward(
    bias: BiasFunction | None, query: QueryBlock, key: Matrices, value: Matrices, distances: Distances
) -> tuple[QueryBlock, Residuals]:
    scores = _einsum_float32("mqd,mtd->mqt", query, key)
    if bias:
        head_biases = bias(distances)
        scores += jnp.tile(head_biases, (len(key) // len(head_biases), 1, 1))
    scores = jnp.where(distances >= 0, scores, -jnp.inf)
    # The weights stay unnormalized, because the output has fewer elements to divide.
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    inverse_sum = 1 / sum_last_axis(weights)
    weights = weights.astype(value.dtype)
    output = (_einsum_float32("mqt,mtd->mqd", weights, value) * inverse_sum).astype(value.dtype)
    return output, (query, key, value, weights, inverse_sum, output)


def _run_backward(
    bias: BiasFunction | None, residuals: Residuals, d_output: QueryBlock
) -> tuple[QueryBlock, Matrices, Matrices, None]:
    query, key, value, weights, inverse_sum, output = residuals
    d_output = (d_output * inverse_sum).astype(value.dtype)
    # The softmax gradient's weighted mean over the keys equals this shorter sum over head_dim.
    mean_d_weights = sum_last_axis(d_output.astype(jnp.float32) * output)
    d_weights = _einsum_float32("mqd,mtd->mqt", d_output, value)
    d_scores = (weights * (d_weights - mean_d_weights)).astype(value.dtype)
    d_key = multiply_transposed(d_scores, query)
    d_value = multiply_transposed(weights, d_output)
    return d_scores @ key, d_key, d_value, None


_attend_softmax.defvjp(_run_forward, _run_backward)
