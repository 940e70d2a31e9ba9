"""The definitions of the attention variants. Their loops are unrolled, so they suit only short sequences."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ltd_jax.ops.attention.shapes import Heads, MoveScores


def causal_attention(
    query: Heads, key: Heads, value: Heads, bias: Float[Array, "1 heads query time"] | None = None
) -> Heads:
    return jax.nn.dot_product_attention(query, key, value, bias, is_causal=True)


def stick_breaking_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    _, seq_len, _, head_dim = query.shape
    fractions = jax.nn.sigmoid(jnp.einsum("bqhd,bkhd->qkbh", query, key) / math.sqrt(head_dim))[..., None]
    outputs = []
    for query_index in range(seq_len):
        output, remainder = jnp.zeros_like(value[:, 0]), jnp.ones(())
        for key_index in reversed(range(query_index)):
            output += remainder * fractions[query_index, key_index] * value[:, key_index]
            remainder *= 1 - fractions[query_index, key_index]
        outputs.append(output)
    return jnp.stack(outputs, axis=1)


def moving_attention(query: Heads, key: Heads, value: Heads, move_scores: MoveScores) -> Heads:
    batch_size, seq_len, head_count, head_dim = query.shape
    shifts = np.stack([np.eye(seq_len, k=move, dtype=np.float32) for move in (1, 0, -1)])
    weights, outputs = jnp.zeros((batch_size, head_count, seq_len)), []
    for query_index in range(seq_len):
        scores = jnp.einsum("bhd,bkhd->bhk", query[:, query_index], key) / math.sqrt(head_dim)
        scores += jnp.einsum("bhm,bhj,mjk->bhk", move_scores[:, query_index], weights, shifts)
        weights = jax.nn.softmax(scores, where=np.arange(seq_len)[None, None] <= query_index)
        outputs.append(jnp.einsum("bhk,bkhd->bhd", weights, value))
    return jnp.stack(outputs, axis=1)
