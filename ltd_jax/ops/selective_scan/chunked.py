"""The selective scan as a loop over chunks of time steps, in plain JAX. It suits any accelerator."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.ops.selective_scan.shapes import Channels, DecayRates, Selection, State
from ltd_jax.runtime import devices

# Doubling the size halves the loop's iterations, and adds a level to the associative scan.
_CHUNK_SIZE_BY_PLATFORM = {"cpu": 4, "gpu": 16, "tpu": 32}

AffineUpdate = tuple[Array, Array]  # (decay, increment), for the map h -> decay * h + increment.


def chunked_scan(
    x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection, chunk_size: int | None = None
) -> Channels:
    """Apply `associative_scan` to each chunk of `chunk_size` steps. The backward pass recomputes states."""
    batch_size, seq_len, channel_count = x.shape
    step_count = min(seq_len, chunk_size or _CHUNK_SIZE_BY_PLATFORM.get(devices.get_platform(), 16))

    def split_chunks(sequence: Float[Array, "batch time n"]) -> Float[Array, "chunk step batch n"]:
        padded = jnp.pad(sequence.swapaxes(0, 1), ((0, -seq_len % step_count), (0, 0), (0, 0)))
        return padded.reshape(-1, step_count, *padded.shape[1:])

    @jax.checkpoint
    def scan_chunk(state: State, chunk: list[Array]) -> tuple[State, Float[Array, "step batch inner"]]:
        scaled_x, delta, b, c = chunk
        updates = (jnp.exp(delta[:, :, None] * a[None, None]), scaled_x[:, :, None] * b[..., None])
        decay, increment = jax.lax.associative_scan(compose_updates, updates)
        states = decay * state[None] + increment
        return states[-1], (states * c[..., None]).sum(axis=2)

    zero_state = jnp.zeros_like(delta, shape=(batch_size, *a.shape))
    chunks = [split_chunks(sequence) for sequence in (delta * x, delta, b, c)]
    y = jax.lax.scan(scan_chunk, zero_state, chunks)[1]
    return y.reshape(-1, batch_size, channel_count)[:seq_len].swapaxes(0, 1)


def compose_updates(earlier: AffineUpdate, later: AffineUpdate) -> AffineUpdate:
    """The update that equals `earlier` followed by `later`."""
    (earlier_decay, earlier_increment), (later_decay, later_increment) = earlier, later
    return earlier_decay * later_decay, earlier_increment * later_decay + later_increment
