"""Attention's array types and block sizes."""

from collections.abc import Callable

from jaxtyping import Array, Float, Int

Activations = Float[Array, "batch time width"]
Heads = Float[Array, "batch time heads head_dim"]
PackedQkv = Float[Array, "batch time 3*width"]  # Queries, then keys, then values.
Distances = Int[Array, "1 query time"]  # The query's position minus the key's.
BiasFunction = Callable[[Distances], Float[Array, "heads query time"]]
MoveScores = Float[Array, "batch time heads 3"]  # For a move of +1, 0 and -1 positions.

# A longer sequence is processed in blocks of queries, so that memory is linear in its length.
QUERY_BLOCK_SIZE = 256
HOPPER_LENGTH_MULTIPLE = 8
