"""The recurrence that Mamba-2, gated linear attention and Gated DeltaNet share. It computes in float32."""

from ltd_jax.ops.linear_attention import chunked, shapes
from ltd_jax.ops.linear_attention.shapes import Beta, Keys, LogDecay, Values
from ltd_jax.runtime import devices

_CHUNK_SIZE = 64
_MIN_CHUNK_SIZE = 16


def linear_attention(
    query: Keys, key: Keys, value: Values, log_decay: LogDecay, beta: Beta | None = None
) -> Values:
    """Read each head's state matrix S with the query, after this step's decay and write.

        S = exp(log_decay) * S
        S = S + outer(key, value)                       if beta is None
        S = S + outer(key, beta * (value - key @ S))    otherwise: the delta rule
        output = query @ S

    Args:
        log_decay: at most 0. With one for each key channel, also at least `shapes.MIN_CHANNEL_LOG_DECAY`.
    """
    chunk_size = _CHUNK_SIZE
    if beta is not None and devices.is_cpu():
        # The triangular inverse is cubic in the chunk size, and the chunks' states shrink with it.
        chunk_size = min(max(key.shape[-1], _MIN_CHUNK_SIZE), _CHUNK_SIZE)
    if log_decay.shape[-1] > 1:
        chunk_size = min(chunk_size, shapes.MAX_CHANNEL_CHUNK_SIZE)
    return chunked.linear_attention(query, key, value, log_decay, beta, chunk_size)
