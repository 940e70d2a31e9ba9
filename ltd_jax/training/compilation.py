"""Compiling `train_step` for a group, and dispatching it to the devices. All use of `pmap` is here."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from ltd_jax.data.pipeline import BatchChunk
from ltd_jax.runtime.devices import Device, compile_for_device, get_core_count, get_required_bytes
from ltd_jax.training import soap
from ltd_jax.training.optimizer import create_train_state
from ltd_jax.training.train_state import TrainState
from ltd_jax.training.train_step import (
    DEVICE_AXIS,
    ChunkInputs,
    Hyperparameters,
    LossBuffer,
    StaticTrainConfig,
    refresh_step,
    train_step,
)

MAX_SNAPSHOT_COUNT = 2  # Copies of the state that a trainer keeps for validation and checkpoints.
_MAX_CHUNK_STEPS = 256
_MAX_CHUNK_BYTES = 8 << 20
_REFRESH = "refresh"


class CompiledTrainStep:
    """`train_step` for each bucket of a group of `run_count` runs, with each batch sharded over `devices`.

    The host dispatches the steps one by one, ahead of the device. A loop or a switch inside the compiled
    function would make a GPU synchronize with the host at every step.
    """

    def __init__(self, config: StaticTrainConfig, run_count: int, devices: Sequence[Device]) -> None:
        self.config, self._run_count, self._devices = config, run_count, list(devices)
        self._local_indices = [index for index, device in enumerate(devices) if device in jax.local_devices()]
        step_bytes = run_count * config.batch_size * max(config.bucket_seq_lens)
        self.max_chunk_steps = int(np.clip(_MAX_CHUNK_BYTES // step_bytes, 1, _MAX_CHUNK_STEPS))
        self.copy_on_device = self._pmap(lambda tree: jax.tree.map(jnp.copy, tree))
        self._functions: dict[int | str, Any] = {}  # By sequence length, and for SOAP also `_REFRESH`.
        self._compile_lock = threading.Lock()
        self._required_bytes = 0

    def compile(self) -> int:
        """Compile, unless already done. Returns the bytes that training needs on each device."""
        with self._compile_lock:
            if not self._functions:
                self._compile_functions()
        return self._required_bytes

    def put_state(self, run_states: Sequence[TrainState]) -> TrainState:
        """Stack each run's state, and replicate the result on the devices."""
        return self.copy_on_device(self._replicate_tree(jax.tree.map(lambda *x: np.stack(x), *run_states)))

    def dispatch_chunk(
        self, state: TrainState, hyperparameters: Hyperparameters, chunk: BatchChunk
    ) -> tuple[TrainState, Float[Array, "devices max_chunk_steps runs"]]:
        """Start `chunk`'s steps without waiting for them. Donates `state`; returns it and the losses."""
        buffer, inputs = self.copy_on_device(
            self._shard_inputs(hyperparameters, chunk.tokens, chunk.start_step)
        )
        for step, bucket_index in enumerate(chunk.bucket_indices.tolist(), chunk.start_step):
            state, buffer = self._functions[self.config.bucket_seq_lens[bucket_index]](state, buffer, inputs)
            if _REFRESH in self._functions and (step + 1) % soap.REFRESH_INTERVAL == 0:
                state = self._functions[_REFRESH](state)
            if self._devices[0].platform == "cpu":
                # Queued steps can exhaust XLA's thread pool, and starve a device that `psum` waits for.
                buffer.step_count.block_until_ready()
        return state, buffer.losses

    def _compile_functions(self) -> None:
        config, run_count = self.config, self._run_count
        run_state = create_train_state(
            config.optimizer, config.model, np.zeros(config.model.flat_size, np.float32)
        )
        state = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (run_count, *leaf.shape)), run_state)
        tokens = np.zeros((0, run_count, config.batch_size, max(config.bucket_seq_lens)), np.uint8)
        hyperparameters = Hyperparameters._make([0] * len(Hyperparameters._fields))
        inputs = self._shard_inputs(Hyperparameters.stack([hyperparameters] * run_count), tokens, 0)
        arguments = self._replicate_tree(state), *inputs
        # Over several hosts, pmap lowers only concrete arrays, and the compiled result cannot be called.
        is_single_process = jax.process_count() == 1
        if is_single_process:
            arguments = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        functions: dict[int | str, Any] = {
            seq_len: self._pmap(functools.partial(train_step, config, seq_len), donate_argnums=(0, 1))
            for seq_len in config.bucket_seq_lens
        }
        if state.opt_state.eigenbases is not None:
            functions[_REFRESH] = self._pmap(functools.partial(refresh_step, config), donate_argnums=0)
        # XLA releases the GIL, so each function compiles while the next is traced.
        with ThreadPoolExecutor(get_core_count() if is_single_process else 1) as pool:
            futures = {}
            for key, function in functions.items():
                lowered = function.lower(*arguments[: 1 if key == _REFRESH else None])
                futures[key] = pool.submit(compile_for_device, self._devices[0], lowered)
        compiled = {key: future.result() for key, future in futures.items()}
        snapshot_bytes = MAX_SNAPSHOT_COUNT * sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        external_bytes = config.model.adapter.estimate_external_bytes(
            config.batch_size // len(self._devices), max(config.bucket_seq_lens) - 1
        )
        compiled_bytes = max(map(get_required_bytes, compiled.values()))
        self._required_bytes = compiled_bytes + snapshot_bytes + external_bytes
        self._functions = compiled if is_single_process else functions

    def _shard_inputs(
        self,
        hyperparameters: Hyperparameters,
        tokens: UInt8[np.ndarray, "steps runs batch seq_len"],
        start_step: int,
    ) -> tuple[LossBuffer, ChunkInputs]:
        """The step axis is padded to `max_chunk_steps`, so that every chunk has the compiled shape."""
        shards = np.split(tokens, len(self._devices), axis=2)
        local_tokens = np.zeros(
            (len(self._local_indices), self.max_chunk_steps, *shards[0].shape[1:]), np.uint8
        )
        for device_tokens, index in zip(local_tokens, self._local_indices, strict=True):
            device_tokens[: len(tokens)] = shards[index]
        buffer = LossBuffer(np.int32(0), np.zeros((self.max_chunk_steps, self._run_count), np.float32))
        buffer, hyperparameters, start = self._replicate_tree((buffer, hyperparameters, np.int32(start_step)))
        return buffer, ChunkInputs(hyperparameters, local_tokens, start)

    def _replicate_tree(self, tree: Any) -> Any:
        device_count = len(self._local_indices)
        return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (device_count, *np.shape(leaf))), tree)

    def _pmap(self, function: Callable[..., Any], **options: Any) -> Any:
        return jax.pmap(function, DEVICE_AXIS, devices=self._devices, **options)


_get_cached_train_step = functools.lru_cache(maxsize=32)(CompiledTrainStep)
_cache_lock = threading.Lock()


def get_compiled_train_step(
    config: StaticTrainConfig, run_count: int, devices: Sequence[Device]
) -> CompiledTrainStep:
    """Groups with equal arguments share one instance, even if they start concurrently."""
    with _cache_lock:
        return _get_cached_train_step(config, run_count, tuple(devices))


def fetch_replicated(tree: Any) -> Any:
    """One device's copy of replicated arrays, on the host."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0)).reshape(leaf.shape[1:]), tree)
