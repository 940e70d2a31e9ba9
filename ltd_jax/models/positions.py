"""The Transformer's position encodings."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ltd_jax.ops.attention.shapes import BiasFunction, Distances, Heads

_MIN_POSITION_DENSITY = 0.25


def _compute_frequencies_and_phases(
    width: int,
) -> tuple[Float[np.ndarray, "1 width"], Float[np.ndarray, "1 width"]]:
    """The phases make even channels sines and odd channels cosines."""
    channels = np.arange(width)[None]
    return 10_000.0 ** (-(channels - channels % 2) / width), channels % 2 * np.pi / 2


def compute_sinusoids(seq_len: int, width: int) -> Float[np.ndarray, "time width"]:
    """The sinusoidal encoding of `seq_len` positions. In NumPy, or XLA would recompute it per sequence."""
    frequencies, phases = _compute_frequencies_and_phases(width)
    return np.sin(np.arange(seq_len)[:, None] * frequencies + phases)


def sample_random_sinusoids(key: PRNGKeyArray, seq_len: int, width: int) -> Float[Array, "time width"]:
    """The sinusoidal encoding of `seq_len` random increasing positions (arXiv 2305.16843), for training.

    Their density varies up to 1, so that evaluation can use consecutive positions and stay deterministic.
    """
    density_key, stride_key = jax.random.split(key)
    density = jax.random.uniform(density_key, minval=_MIN_POSITION_DENSITY)
    positions = jax.random.geometric(stride_key, density, (seq_len, 1)).cumsum(axis=0) - 1
    frequencies, phases = _compute_frequencies_and_phases(width)
    return jnp.sin(positions * frequencies + phases)


def apply_rope(x: Heads) -> Heads:
    """Rotate each pair of channels of `x` by an angle proportional to the position."""
    sinusoids = jnp.asarray(compute_sinusoids(x.shape[1], x.shape[3]), x.dtype)[None, :, None]
    sine, cosine = sinusoids[..., 0::2], sinusoids[..., 1::2]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cosine - second * sine, first * sine + second * cosine], axis=-1)


def compute_alibi_bias(head_count: int, distances: Distances) -> Float[Array, "heads query time"]:
    """A penalty proportional to the distance, with slopes that decrease geometrically to 1/256."""
    return -distances * 2.0 ** (-8 * jnp.arange(1, head_count + 1)[:, None, None] / head_count)


def compute_hard_alibi_bias(head_count: int, distances: Distances) -> Float[Array, "heads query time"]:
    """A mask that limits the first half of the heads to the last 1, 2, 3, ... tokens (arXiv 2402.01032)."""
    window_sizes = jnp.arange(1, head_count + 1)[:, None, None]
    return jnp.where((window_sizes > head_count // 2) | (distances < window_sizes), 0, -jnp.inf)


def compute_window_bias(
    window: int, other_bias: BiasFunction | None, distances: Distances
) -> Float[Array, "#heads query time"]:
    """`other_bias`, or zero, within the last `window` tokens, and a mask before them."""
    return jnp.where(distances < window, other_bias(distances) if other_bias else 0.0, -jnp.inf)
