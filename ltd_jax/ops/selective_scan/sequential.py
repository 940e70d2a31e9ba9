"""The selective scan one step at a time, over tiles of sequences whose state fits in a CPU's cache."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ltd_jax.ops.selective_scan.shapes import Channels, DecayRates, Selection
from ltd_jax.runtime import devices

# The backward pass stores a tile's state at every step, and all of those should stay in the cache.
_MAX_TILE_STATE_ELEMENTS = 2_048

Tiled = Float[Array, "tile time sequence n"]
StepVectors = Float[Array, "sequence n"]
TileState = Float[Array, "sequence state inner"]
StateHistory = Float[Array, "time sequence state inner"]
Arrays = tuple[Array, ...]


def sequential_scan(x: Channels, delta: Channels, a: DecayRates, b: Selection, c: Selection) -> Channels:
    """Scan each tile of the batch in turn. On an accelerator, the batch is one tile."""
    batch_size, seq_len, channel_count = x.shape
    max_tile_size = max(1, _MAX_TILE_STATE_ELEMENTS // a.size) if devices.is_cpu() else batch_size
    tile_count = math.ceil(batch_size / max_tile_size)
    tile_size = math.ceil(batch_size / tile_count)

    def split_tiles(sequence: Float[Array, "batch time n"]) -> Tiled:
        padded = jnp.pad(sequence, ((0, tile_count * tile_size - batch_size), (0, 0), (0, 0)))
        return padded.reshape(tile_count, tile_size, seq_len, -1).swapaxes(1, 2)

    y = _scan_tiles(a, tuple(split_tiles(sequence) for sequence in (delta * x, delta, b, c)))
    return y.swapaxes(1, 2).reshape(-1, seq_len, channel_count)[:batch_size]


def _compute_decay(a: DecayRates, delta: StepVectors) -> TileState:
    return jnp.exp(delta[:, None] * a[None])


def _update_state(
    a: DecayRates, state: TileState, scaled_x: StepVectors, delta: StepVectors, b: StepVectors
) -> TileState:
    return _compute_decay(a, delta) * state + scaled_x[:, None] * b[:, :, None]


def _create_zero_state(a: DecayRates, tiled: Tiled) -> TileState:
    return jnp.zeros_like(tiled, shape=(tiled.shape[2], *a.shape))


def _contract_state_axis(state: TileState, weights: StepVectors) -> StepVectors:
    return jnp.einsum("sn,snd->sd", weights, state, precision="highest")


def _contract_channel_axis(state: TileState, weights: StepVectors) -> StepVectors:
    return (state * weights[..., None, :]).sum(axis=-1)


@jax.custom_vjp
def _scan_tiles(a: DecayRates, tiles: Arrays) -> Tiled:
    """`tiles` holds `delta * x`, `delta`, `b` and `c`."""

    def run_step(state: TileState, step_inputs: Arrays) -> tuple[TileState, StepVectors]:
        scaled_x, delta, b, c = step_inputs
        state = _update_state(a, state, scaled_x, delta, b)
        return state, _contract_state_axis(state, c)

    return jax.lax.map(lambda tile: jax.lax.scan(run_step, _create_zero_state(a, tiles[0]), tile)[1], tiles)


def _run_forward(a: DecayRates, tiles: Arrays) -> tuple[Tiled, tuple[DecayRates, Arrays]]:
    return _scan_tiles(a, tiles), (a, tiles)


def _run_backward(residuals: tuple[DecayRates, Arrays], d_y: Tiled) -> tuple[DecayRates, Arrays]:
    """Recomputes each tile's states, so that only one tile's history is stored at a time."""
    a, tiles = residuals
    zeros = _create_zero_state(a, d_y)
    time_indices = jnp.arange(d_y.shape[1], dtype=jnp.uint32)

    def recompute_step(
        carry: tuple[TileState, StateHistory], step_inputs: Arrays
    ) -> tuple[tuple[TileState, StateHistory], StepVectors]:
        state, history = carry
        time_index, scaled_x, delta, b, _, d_y = step_inputs
        history = jax.lax.dynamic_update_index_in_dim(history, state, time_index, 0)
        state = _update_state(a, state, scaled_x, delta, b)
        return (state, history), _contract_channel_axis(state, d_y)

    def backpropagate_tile(
        carry: tuple[TileState, StateHistory], tile: Arrays
    ) -> tuple[tuple[TileState, StateHistory], Arrays]:
        d_a, history = carry
        (_, history), d_c = jax.lax.scan(recompute_step, (zeros, history), (time_indices, *tile))

        def step_backward(
            carry: tuple[TileState, TileState], step_inputs: Arrays
        ) -> tuple[tuple[TileState, TileState], Arrays]:
            d_state, d_a = carry
            time_index, scaled_x, delta, b, c, d_y = step_inputs
            d_state = d_state + d_y[:, None] * c[:, :, None]
            d_previous = d_state * _compute_decay(a, delta)
            d_exponent = d_previous * jax.lax.dynamic_index_in_dim(history, time_index, keepdims=False)
            d_delta = _contract_state_axis(d_exponent * a[None], jnp.ones_like(b))
            d_scaled_x = _contract_state_axis(d_state, b)
            d_b = _contract_channel_axis(d_state, scaled_x)
            return (d_previous, d_a + d_exponent * delta[:, None]), (d_scaled_x, d_delta, d_b)

        (_, d_a), gradients = jax.lax.scan(step_backward, (zeros, d_a), (time_indices, *tile), reverse=True)
        return (d_a, history), (*gradients, d_c)

    history = jnp.broadcast_to(zeros, (len(time_indices), *zeros.shape))
    (d_a, _), d_tiles = jax.lax.scan(backpropagate_tile, (zeros, history), (*tiles, d_y))
    return d_a.sum(axis=0), d_tiles


_scan_tiles.defvjp(_run_forward, _run_backward)
