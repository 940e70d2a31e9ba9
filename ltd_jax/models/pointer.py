"""A hybrid that generalizes to longer sequences. `docs/generalisation.md` has its ablations."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from ltd_jax.models.backbone import Backbone
from ltd_jax.models.base import StateSize, check_head_count
from ltd_jax.models.layers import Activations, Linear, Norm
from ltd_jax.models.lstm import LstmRecurrence
from ltd_jax.ops.attention import moving_attention
from ltd_jax.ops.lstm.shapes import State, StateSequence

# A move's score must exceed every other key's, which would take long to learn from a unit scale.
_MOVE_GAIN = 4
_STATE_GAIN = 2


class SignedRecurrence(nn.Module):
    """A time-major gated diagonal recurrence whose eigenvalues may be negative (arXiv 2411.12537)."""

    @nn.compact
    def __call__(self, x: StateSequence) -> StateSequence:
        width = x.shape[-1]
        bias_init = nn.initializers.constant(jnp.linspace(-3, 3, width))  # Decays from nearly -1 to nearly 1.
        preactivations = Linear(width, use_bias=True, bias_init=bias_init, name="keep")(x)
        decays = jnp.tanh(preactivations.astype(jnp.float32))
        increments = (1 - decays**2) * Linear(width, name="write")(x)

        def run_step(state: State, step_inputs: tuple[State, State]) -> tuple[State, State]:
            decay, increment = step_inputs
            state = decay * state + increment
            return state, state

        states = jax.lax.scan(run_step, jnp.zeros_like(decays[0]), (decays, increments))[1]
        return Linear(width, name="output")(states.astype(x.dtype))


class PointerBlock(nn.Module):
    """An LSTM and a signed recurrence, whose summed states condition a moving attention."""

    heads: int

    @nn.compact
    def __call__(self, x: Activations) -> Activations:
        batch_size, seq_len, width = x.shape
        time_major = x.swapaxes(0, 1)
        lstm_states = LstmRecurrence(x.dtype, name="recurrence")(Linear(4 * width, name="input")(time_major))
        states = (lstm_states + SignedRecurrence(name="signed")(time_major)).swapaxes(0, 1)

        x = Norm(subtract_mean=True, name="norm")(x + _STATE_GAIN * states)
        query, key, value = (Linear(width, name=name)(x) for name in ("query", "key", "value"))
        move_scores = _MOVE_GAIN * Linear(3 * self.heads, use_bias=True, name="moves")(x)
        attention_output = moving_attention(
            *(
                array.reshape(batch_size, seq_len, self.heads, -1)
                for array in (query, key, value, move_scores)
            )
        )
        return states + Linear(width, name="output")(attention_output.reshape(x.shape))


class Pointer(Backbone):
    """A stack of `PointerBlock`s with `heads` attention heads each, and no position encoding."""

    heads: int = 4

    search_space = {"heads": [2, 4, 8]}

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        check_head_count(self.width, self.heads)

    def mixer(self) -> nn.Module:
        return PointerBlock(self.heads)

    def get_state_size(self) -> StateSize:
        # Each token has a key, a value, and its weight in each head's previous attention.
        return 3 * self.layers * self.width, self.layers * (2 * self.width + self.heads)
