"""The definition of the selective scan (Gu and Dao, 2024, algorithm 2)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ltd_jax.ops.selective_scan.shapes import Channels, DecayRates, Selection


def selective_scan(x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection) -> Channels:
    def run_step(state: Array, step_inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        x, delta, b, c = step_inputs
        state = jnp.exp(delta[None] * a) * state + jnp.outer(b, delta * x)
        return state, c @ state

    def scan_sequence(*inputs: Array) -> Array:
        return jax.lax.scan(run_step, jnp.zeros_like(a), inputs)[1]

    return jax.vmap(scan_sequence)(x, delta, b, c)
