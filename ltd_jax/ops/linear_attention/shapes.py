"""Linear attention's array types. Queries and keys may have one head, which all value heads then share."""

from jaxtyping import Array, Float

Keys = Float[Array, "batch time #heads key_dim"]  # Also the queries.
Values = Float[Array, "batch time heads value_dim"]
LogDecay = Float[Array, "batch time heads #key_dim"]  # One for each head, or one for each key channel.
Beta = Float[Array, "batch time heads 1"]

# With a decay for each channel, a chunk's cumulative decay is inverted, and that must not overflow float32.
MIN_CHANNEL_LOG_DECAY = -4.0
MAX_CHANNEL_CHUNK_SIZE = 16
