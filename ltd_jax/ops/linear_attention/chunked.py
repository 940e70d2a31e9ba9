"""Linear attention as matrix products within chunks of time steps, and a scan over the chunks' states.

The axes are `chunk` (its index) and `step` (within a chunk). `cumulative` is the log decay from the start of
a chunk through each step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ltd_jax.ops.dense import multiply_transposed
from ltd_jax.ops.linear_attention.shapes import Beta, Keys, LogDecay, Values

Chunks = Float[Array, "chunk batch #heads step dim"]
StepPairs = Float[Array, "chunk batch heads step step"]
State = Float[Array, "batch heads key_dim value_dim"]


def linear_attention(
    query: Keys, key: Keys, value: Values, log_decay: LogDecay, beta: Beta | None, max_chunk_size: int
) -> Values:
    batch_size, seq_len, head_count, value_dim = value.shape
    chunk_count = -(-seq_len // max_chunk_size)
    chunk_size = -(-seq_len // chunk_count)

    def split_chunks(x: Float[Array, "batch time heads dim"]) -> Chunks:
        x = jnp.pad(x.astype(jnp.float32), ((0, 0), (0, chunk_count * chunk_size - seq_len), (0, 0), (0, 0)))
        return x.reshape(batch_size, chunk_count, chunk_size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    query, key, writes, log_decay, beta = jax.tree.map(split_chunks, (query, key, value, log_decay, beta))
    lower_ones = np.tri(chunk_size, dtype=np.float32)
    cumulative = jnp.einsum("ij,...jd->...id", lower_ones, log_decay, precision="highest")
    decay, total = jnp.exp(cumulative), cumulative[..., -1:, :]

    erasers = None
    if beta is not None:
        # Each write subtracts what its key reads, from earlier writes and the state: a triangular system.
        interactions = beta * _compute_decayed_products(key, key, cumulative)
        solver = _invert_unit_lower_triangular(interactions)
        writes, erasers = solver @ (beta * writes), solver @ (beta * decay * key)

    def process_chunk(state: State, inputs: Any) -> tuple[State, Any]:
        writes, erasers, final_keys, chunk_decay = inputs
        writes = writes if erasers is None else writes - erasers @ state
        next_state = chunk_decay * state + multiply_transposed(final_keys, writes)
        return next_state, (state, None if erasers is None else writes)

    scores = _compute_decayed_products(query, key, cumulative)
    if chunk_count == 1:
        output = scores @ writes
    else:
        initial_state = jnp.zeros((batch_size, head_count, key.shape[-1], value_dim))
        inputs = writes, erasers, key * jnp.exp(total - cumulative), jnp.exp(total).mT
        _, (states, corrected_writes) = jax.lax.scan(process_chunk, initial_state, inputs)
        output = (
            scores @ (writes if corrected_writes is None else corrected_writes) + (decay * query) @ states
        )
    output = output.transpose(1, 0, 3, 2, 4).reshape(batch_size, -1, head_count, value_dim)
    return output[:, :seq_len].astype(value.dtype)


def _compute_decayed_products(left: Chunks, right: Chunks, cumulative: Chunks) -> StepPairs:
    """`left[i] @ right[j]`, decayed from step j to step i. Zero for j > i."""
    is_causal = np.tri(cumulative.shape[-2], dtype=bool)[None, None, None]
    if cumulative.shape[-1] == 1:
        return (left @ right.mT) * jnp.exp(jnp.where(is_causal, cumulative - cumulative.mT, -jnp.inf))
    return jnp.where(is_causal, (left * jnp.exp(cumulative)) @ (right * jnp.exp(-cumulative)).mT, 0)


@jax.custom_vjp
def _invert_unit_lower_triangular(matrix: StepPairs) -> StepPairs:
    """The inverse of the identity plus the entries of `matrix` below its diagonal.

    Each round merges the inverses of adjacent diagonal blocks. `solve_triangular` would call LAPACK on a CPU,
    which can deadlock XLA's thread pool, and a Neumann series would cancel catastrophically.
    """
    size = matrix.shape[-1]
    rows, columns = np.indices((1, 1, 1, size, size))[-2:]

    def select_off_diagonal_blocks(block_size: int) -> StepPairs:
        is_selected = (rows // block_size % 2 == 1) & (columns // block_size == rows // block_size - 1)
        return jnp.where(is_selected, matrix, 0)

    inverse, block_size = (rows == columns) - select_off_diagonal_blocks(1), 2
    while block_size < size:
        inverse -= inverse @ select_off_diagonal_blocks(block_size) @ inverse
        block_size *= 2
    return inverse


def _run_forward(matrix: StepPairs) -> tuple[StepPairs, StepPairs]:
    inverse = _invert_unit_lower_triangular(matrix)
    return inverse, inverse


def _run_backward(inverse: StepPairs, d_inverse: StepPairs) -> tuple[StepPairs]:
    return (-jnp.tril(multiply_transposed(inverse, d_inverse) @ inverse.mT, -1),)


_invert_unit_lower_triangular.defvjp(_run_forward, _run_backward)
