"""Cheap uniform noise for dropout masks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt32


def sample_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Sample values in [0, 1) as a keyed hash of each element's index, which XLA fuses into its consumer.

    Only the two salts come from JAX's generator, which on a CPU would cost more than the masked layer.
    """
    first_salt, second_salt = jax.random.bits(key, (2,), jnp.uint32)
    indices = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    bits = _mix_bits(_mix_bits(indices + first_salt) ^ second_salt)
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _mix_bits(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Apply MurmurHash3's 32-bit finalizer."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> 16)
