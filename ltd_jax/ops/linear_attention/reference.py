"""The definition of linear attention: one step at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.ops.linear_attention.shapes import Beta, Keys, LogDecay, Values

State = Float[Array, "batch heads key_dim value_dim"]


def linear_attention(
    query: Keys, key: Keys, value: Values, log_decay: LogDecay, beta: Beta | None = None
) -> Values:
    def step_forward(state: State, inputs: tuple[Array, ...]) -> tuple[State, Array]:
        query, key, value, log_decay, beta = inputs
        state = jnp.exp(log_decay)[..., None] * state
        if beta is not None:
            value = beta * (value - (key[..., None] * state).sum(axis=-2))
        state += key[..., None] * value[..., None, :]
        return state, (query[..., None] * state).sum(axis=-2)

    batch_size, _, head_count, value_dim = value.shape
    state = jnp.zeros((batch_size, head_count, key.shape[-1], value_dim))
    inputs = jax.tree.map(lambda x: x.swapaxes(0, 1), (query, key, value, log_decay, beta))
    return jax.lax.scan(step_forward, state, inputs)[1].swapaxes(0, 1)
