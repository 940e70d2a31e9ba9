"""The training step of a group of runs: a pure function, which `compilation` maps over the devices."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from ltd_jax.models.adapters.flat_model import FlatModel, Params, create_run_keys
from ltd_jax.runtime import devices
from ltd_jax.tasks.vocabulary import MARKER_2, PAD
from ltd_jax.training import optimizer
from ltd_jax.training.train_state import TrainState

DEVICE_AXIS = "devices"
_FINAL_LEARNING_RATE_FRACTION = 0.01
_MIN_CPU_MICROBATCH_TOKENS = 512


@dataclass(frozen=True)
class StaticTrainConfig:
    """What the runs of a group share, and what is therefore compiled in."""

    model: FlatModel
    bucket_seq_lens: tuple[int, ...]
    batch_size: int
    warmup_fraction: float
    loss: str
    dtype: str
    has_dropout: bool
    optimizer: str = "adamw"
    static_dropout_rate: float = 0.0  # For a model that cannot take a traced rate.


class Hyperparameters(NamedTuple):
    """What may differ between the runs of a group: scalars for one run, or arrays with an entry per run."""

    learning_rate: Any
    weight_decay: Any
    dropout: Any
    clip_norm: Any
    steps: Any
    # The mean number of loss tokens in a batch: constant, so that a token has equal weight in every bucket.
    batch_tokens: Any
    seed: Any
    # Early stopping: the learning rate falls linearly to 0 over the `decay_steps` before `final_step`.
    final_step: Any = math.inf
    decay_steps: Any = 1

    @classmethod
    def stack(cls, runs: list["Hyperparameters"]) -> "Hyperparameters":
        columns = zip(cls._fields, zip(*runs, strict=True), strict=True)
        return cls._make(
            np.array(column, np.uint32 if name == "seed" else np.float32) for name, column in columns
        )


class ChunkInputs(NamedTuple):
    """The inputs of several consecutive steps, transferred to the device at once."""

    hyperparameters: Hyperparameters
    tokens: UInt8[ArrayLike, "steps runs batch seq_len"]
    start_step: Int[ArrayLike, ""]


class LossBuffer(NamedTuple):
    """The number of completed steps of a chunk, and their losses."""

    step_count: Int[ArrayLike, ""]
    losses: Float[ArrayLike, "steps runs"]


def train_step(
    config: StaticTrainConfig, seq_len: int, state: TrainState, buffer: LossBuffer, inputs: ChunkInputs
) -> tuple[TrainState, LossBuffer]:
    """Take the chunk's next step, on this device's shard of a batch from the bucket of length `seq_len`."""
    step = jnp.add(inputs.start_step, buffer.step_count)
    tokens = jnp.asarray(inputs.tokens)[buffer.step_count, :, :, :seq_len]
    compute_gradient = _map_over_runs(functools.partial(_compute_loss_and_gradient, config, step))
    update_state = _map_over_runs(functools.partial(_update_state, config, step))
    with _set_matmul_precision(config):
        shard_results = compute_gradient(state.flat_params, inputs.hyperparameters, tokens)
        loss, gradient = jax.lax.psum(shard_results, DEVICE_AXIS)
        state = update_state(state, inputs.hyperparameters, gradient)
    losses = jax.lax.dynamic_update_index_in_dim(jnp.asarray(buffer.losses), loss, buffer.step_count, 0)
    return state, LossBuffer(buffer.step_count + 1, losses)


def refresh_step(config: StaticTrainConfig, state: TrainState) -> TrainState:
    """Refresh each run's SOAP eigenbases."""
    with _set_matmul_precision(config):
        return _map_over_runs(functools.partial(optimizer.refresh_eigenbases, config.model))(state)


def get_loss_mask(tokens: Int[Array, "batch seq_len"], loss: str) -> Bool[Array, "batch seq_len-1"]:
    """Which of the tokens after START enter the loss: those of the "string", or of its "completion"."""
    is_token = tokens[:, 1:] != PAD
    if loss == "string":
        return is_token
    prompt_end = jnp.argmax(tokens == MARKER_2, axis=1)
    return is_token & (jnp.arange(tokens.shape[1] - 1)[None] >= prompt_end[:, None])


def _compute_loss_and_gradient(
    config: StaticTrainConfig,
    step: Int[Array, ""],
    flat_params: Float[Array, " parameters"],
    hyperparameters: Hyperparameters,
    tokens: UInt8[Array, "batch seq_len"],
) -> tuple[Float[Array, ""], Float[Array, " parameters"]]:
    step_key = jax.random.fold_in(create_run_keys(hyperparameters.seed)[1], step)
    dropout_key = jax.random.fold_in(step_key, jax.lax.axis_index(DEVICE_AXIS))
    dropout_rate = config.static_dropout_rate or (hyperparameters.dropout if config.has_dropout else None)
    params = config.model.unflatten_params(flat_params)

    @jax.value_and_grad
    def loss_fn(params: Params, tokens: UInt8[Array, "rows seq_len"], key: PRNGKeyArray) -> Float[Array, ""]:
        loss_mask, dtype = get_loss_mask(tokens, config.loss), jnp.dtype(config.dtype)
        loss = config.model.adapter.compute_loss(params, tokens, loss_mask, dtype, (dropout_rate, key))
        return loss / hyperparameters.batch_tokens

    def accumulate_microbatch(total: Any, microbatch: tuple[Array, PRNGKeyArray]) -> tuple[Any, None]:
        return optax.tree.add(total, loss_fn(params, *microbatch)), None

    count = _get_microbatch_count(*tokens.shape) if config.model.spec.is_traceable else 1
    if count == 1:
        loss, gradient = loss_fn(params, tokens, dropout_key)
    else:
        microbatches = tokens.reshape(count, -1, tokens.shape[1]), jax.random.split(dropout_key, count)
        zeros = optax.tree.zeros_like((flat_params[0], params))
        loss, gradient = jax.lax.scan(accumulate_microbatch, zeros, microbatches)[0]
    return loss, config.model.flatten_params(gradient)


@functools.partial(jax.jit, static_argnums=0)  # Traced once for all the buckets.
def _update_state(
    config: StaticTrainConfig,
    step: Int[Array, ""],
    state: TrainState,
    hyperparameters: Hyperparameters,
    gradient: Float[Array, " parameters"],
) -> TrainState:
    # The schedule is a function of the percentage completed, so that the step count is not compiled in.
    warmup_percent: Any = 100 * config.warmup_fraction
    schedule = optax.warmup_cosine_decay_schedule(0, 1, warmup_percent, 100, _FINAL_LEARNING_RATE_FRACTION)
    learning_rate = hyperparameters.learning_rate * schedule(100 * (step + 0.5) / hyperparameters.steps)
    learning_rate *= jnp.clip((hyperparameters.final_step - step) / hyperparameters.decay_steps, 0, 1)
    gradient, _ = optax.clip_by_global_norm(hyperparameters.clip_norm).update(gradient, optax.EmptyState())
    return optimizer.apply_gradient(
        config.optimizer, config.model, state, gradient, step, learning_rate, hyperparameters.weight_decay
    )


def _get_microbatch_count(batch_size: int, seq_len: int) -> int:
    """A CPU is nearly twice as fast on microbatches, whose activations stay in its cache."""
    max_count = batch_size * seq_len // _MIN_CPU_MICROBATCH_TOKENS if devices.is_cpu() else 1
    return max(count for count in range(1, max(1, max_count) + 1) if batch_size % count == 0)


def _map_over_runs(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap`, except for a single run, whose plain matrix products are faster than batched ones."""

    def call_per_run(*arguments: Any) -> Any:
        if len(jax.tree.leaves(arguments)[0]) > 1:
            return jax.vmap(function)(*arguments)
        result = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
        return jax.tree.map(lambda leaf: leaf[None], result)

    return call_per_run


def _set_matmul_precision(config: StaticTrainConfig) -> contextlib.AbstractContextManager[None]:
    """By default a GPU rounds the operands of a float32 product to TF32, and a TPU to bfloat16.

    A CPU never does, and setting a precision there would only select other kernels.
    """
    is_needed = config.dtype == "float32" and not devices.is_cpu()
    return jax.default_matmul_precision("highest") if is_needed else contextlib.nullcontext()
