"""Runs a model over examples of any sequence length, in float32 and in bounded memory."""

import bisect
import functools
import math
import threading
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from ltd_jax.errors import UserError
from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.models.losses import compute_token_losses
from ltd_jax.runtime import devices, signals
from ltd_jax.tasks import vocabulary
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.vocabulary import MARKER_2, PAD, Counts, Tokens

# A CPU is fastest on batches that fit in its cache; an accelerator needs large ones.
_CPU_BATCH_TOKENS = 3_072
_ACCELERATOR_BATCH_TOKENS = 98_304
_MAX_CPU_BATCH_BYTES = 1 << 30
_MIN_PADDING_MULTIPLE = 24
# One longer sequence can outlast the grace period of a stop signal.
_MAX_BLOCKING_SEQ_LEN = 2_048
_POLL_INTERVAL_SECONDS = 0.1

TokenLosses = Float[np.ndarray, "count seq_len"]  # NaN where the logits are not finite.


@dataclass(frozen=True)
class Scores:
    """The result of one teacher-forced pass. Column 0 is the first token of each completion.

    Attributes:
        predicted_tokens: The argmax of the logits, given the true prefix.
        error_mask: True where the predicted token is incorrect. False past the end of the completion.
        token_losses: The cross-entropy of each token. Zero past the end of the completion.
        has_correct_letters: Whether the answer would be correct if the model were told where it ends.
    """

    predicted_tokens: UInt8[np.ndarray, "count completion_length"]
    error_mask: Bool[np.ndarray, "count completion_length"]
    token_losses: Float[np.ndarray, "count completion_length"]
    has_correct_letters: Bool[np.ndarray, " count"]

    @property
    def loss(self) -> Float[np.ndarray, " count"]:
        """The cross-entropy, summed over the completion."""
        return self.token_losses.sum(axis=1, dtype=np.float64)

    @property
    def is_nonfinite(self) -> Bool[np.ndarray, " count"]:
        """Whether a completion has non-finite logits, which invalidate its other scores."""
        return np.isnan(self.loss)

    @property
    def is_correct(self) -> Bool[np.ndarray, " count"]:
        """Whether every token is correct. For a causal model, this is exact match under greedy decoding."""
        return np.asarray(~self.error_mask.any(axis=1))


class _CompiledPredictor(NamedTuple):
    batch_size: int
    predict: Callable[..., Any]


def get_padded_seq_len(seq_len: int) -> int:
    """Round `seq_len` up to one of a few values, because each value needs its own compilation."""
    multiple = _MIN_PADDING_MULTIPLE * 2 ** max(0, (seq_len // _MIN_PADDING_MULTIPLE).bit_length() - 3)
    return -(-seq_len // multiple) * multiple


class Evaluator:
    """Scores and decodes with `model` on `device`, and caches a compiled function per sequence length.

    It is thread-safe. Its methods raise UserError if one sequence does not fit in the device's memory, and,
    unless documented otherwise, TerminationRequested after a stop signal.

    Args:
        model: The model, whose parameters are passed to each method.
        device: The device to compute on.
        max_batch_size: Avoids padding a small number of examples to a full batch.
    """

    def __init__(self, model: FlatModel, device: devices.Device, max_batch_size: int | None = None) -> None:
        self._model, self._device, self._max_batch_size = model, device, max_batch_size
        self._predictors_by_seq_len: dict[int, _CompiledPredictor] = {}
        self._compilation_lock = threading.Lock()

    def score_examples(
        self, flat_params: FlatParams, examples: Examples, is_interruptible: bool = True
    ) -> Scores:
        """Score the completions of `examples` in one pass. Ignores stop signals unless `is_interruptible`."""
        predicted_tokens, predicted_letters, losses = self._predict_tokens(
            flat_params, examples.tokens, examples.seq_len, examples.prompt_seq_len, is_interruptible
        )
        offsets = np.arange(examples.completion_length.max())
        completion_mask = offsets < examples.completion_length[:, None]
        answer_mask = offsets < examples.completion_length[:, None] - 1
        positions = np.where(completion_mask, examples.prompt_seq_len[:, None] + offsets, 0)
        index = np.arange(len(examples))[:, None], positions
        return Scores(
            predicted_tokens=predicted_tokens[index],
            error_mask=completion_mask & (predicted_tokens[index] != examples.tokens[index]),
            token_losses=np.where(completion_mask, losses[index], 0),
            has_correct_letters=~(answer_mask & (predicted_letters[index] != examples.tokens[index])).any(
                axis=1
            ),
        )

    def compute_validation_metrics(self, examples: Examples, flat_params: FlatParams) -> tuple[float, float]:
        """The accuracy in percent and the mean loss per completion token, or NaNs for non-finite logits.

        Ignores stop signals, because the checkpoint that a stop saves includes this validation.
        """
        scores = self.score_examples(flat_params, examples, is_interruptible=False)
        if scores.is_nonfinite.any():
            return math.nan, math.nan
        accuracy = 100 * int(scores.is_correct.sum()) / len(examples)
        return accuracy, float(scores.loss.sum() / examples.completion_length.sum())

    def generate_completions(
        self, flat_params: FlatParams, examples: Examples, max_new_tokens: Counts
    ) -> list[str]:
        """Decode greedily from the prompts of `examples`, through the first `2` or for `max_new_tokens`.

        Raises:
            UserError: the model returns non-finite logits.
        """
        starts, ends = examples.prompt_seq_len, examples.prompt_seq_len.copy()
        max_ends = starts + max_new_tokens
        tokens = vocabulary.pad_tokens(examples.tokens, max_ends.max())
        tokens *= np.arange(tokens.shape[1]) < starts[:, None]
        active_rows = np.arange(len(examples))
        while len(active_rows):
            # Never shorter than in `score_examples`, so that both have the same rounding errors.
            seq_lens = np.maximum(ends + 1, examples.seq_len)[active_rows]
            predicted_tokens, _, losses = self._predict_tokens(
                flat_params, tokens[active_rows], seq_lens, ends[active_rows], is_interruptible=True
            )
            next_index = np.arange(len(active_rows)), ends[active_rows]
            if len(nonfinite_rows := active_rows[np.isnan(losses[next_index])]):
                row = nonfinite_rows[0]
                position = self._find_nonfinite_position(flat_params, tokens[row, : ends[row] + 1])
                prompt = vocabulary.decode_tokens(tokens[row, 1 : starts[row]])
                raise UserError(
                    f"{describe_nonfinite_logits(position)}, so it cannot complete {prompt!r:.80}. "
                    "Use a shorter prompt, or train a model with a longer position table."
                )
            tokens[active_rows, ends[active_rows]] = next_tokens = predicted_tokens[next_index]
            ends[active_rows] += 1
            active_rows = active_rows[(next_tokens != MARKER_2) & (ends < max_ends)[active_rows]]
        return [
            vocabulary.decode_tokens(row[start:end])
            for row, start, end in zip(tokens, starts, ends, strict=True)
        ]

    def find_first_nonfinite_position(
        self, flat_params: FlatParams, examples: Examples, scores: Scores
    ) -> int:
        """The first position with non-finite logits in the first example that `scores` flags. START is 0."""
        row = scores.is_nonfinite.argmax()
        return self._find_nonfinite_position(flat_params, examples.tokens[row, : examples.seq_len[row]])

    def _find_nonfinite_position(self, flat_params: FlatParams, tokens: UInt8[np.ndarray, " seq_len"]) -> int:
        """Search over prefixes of `tokens`, because attention propagates a NaN to earlier positions."""
        device_params, last_position = jax.device_put(flat_params, self._device), len(tokens) - 2

        def is_nonfinite(position: int) -> bool:
            *_, losses = self._predict_batches(
                device_params, tokens[None, : position + 2], is_interruptible=True
            )
            return bool(np.isnan(losses[0, -1]))

        # Exponential search tries the same prefix lengths for every sequence, so each compiles once.
        low, high = 0, 0
        while high < last_position and not is_nonfinite(high):
            low, high = high + 1, 2 * high + 1
        return bisect.bisect_left(range(min(high, last_position)), True, low, key=is_nonfinite)

    def _predict_tokens(
        self,
        flat_params: FlatParams,
        tokens: Tokens,
        seq_lens: Counts,
        first_scored_positions: Counts,
        is_interruptible: bool,
    ) -> tuple[Tokens, Tokens, TokenLosses]:
        """For each position, the argmax, the argmax without the closing `2`, and the actual token's loss.

        Rows are grouped by padded sequence length. Padding can exceed a model's position table or the
        device's memory, so rows that fail are retried with less of it.
        """
        unique_seq_lens, inverse = np.unique(seq_lens, return_inverse=True)
        padded_seq_lens = np.array([get_padded_seq_len(int(value)) for value in unique_seq_lens])[inverse]
        device_params, positions = jax.device_put(flat_params, self._device), np.arange(tokens.shape[1])
        predicted_tokens, predicted_letters = np.zeros((2, *tokens.shape), np.uint8)
        losses = np.zeros(tokens.shape, np.float32)
        for seq_len in np.unique(padded_seq_lens).tolist():
            rows = np.flatnonzero(padded_seq_lens == seq_len)
            while len(rows):
                try:
                    group_outputs = self._predict_batches(
                        device_params, vocabulary.pad_tokens(tokens[rows], seq_len), is_interruptible
                    )
                except UserError:
                    if seq_len == seq_lens[rows].max():
                        raise
                else:
                    for output, values in zip(
                        (predicted_tokens, predicted_letters, losses), group_outputs, strict=True
                    ):
                        output[rows, :seq_len] = values[:, : len(positions)]
                    is_scored = first_scored_positions[rows, None] <= positions
                    is_scored &= positions < seq_lens[rows, None]
                    is_nonfinite = (np.isnan(losses[rows]) & is_scored).any(axis=1)
                    rows = rows[is_nonfinite & (seq_lens[rows] < seq_len)]
                seq_len = int(seq_lens[rows].max(initial=0))
        return predicted_tokens, predicted_letters, losses

    def _predict_batches(
        self, device_params: Float[Array, " flat_size"], tokens: Tokens, is_interruptible: bool
    ) -> tuple[Tokens, Tokens, TokenLosses]:
        """Like `_predict_tokens`, at exactly the sequence length of `tokens`. Column 0 is zero."""
        row_count, seq_len = tokens.shape

        def call_function[Result](function: Callable[..., Result], *arguments: Any) -> Result:
            if is_interruptible:
                signals.raise_if_stop_requested()
            with devices.unwrap_callback_errors():
                if is_interruptible and seq_len > _MAX_BLOCKING_SEQ_LEN:
                    return _call_interruptibly(functools.partial(function, *arguments))
                return function(*arguments)

        batch_size, predict = call_function(self._get_predictor, seq_len)
        batches = np.pad(tokens, ((0, -row_count % batch_size), (0, 0))).reshape(-1, batch_size, seq_len)
        # Dispatch every batch before fetching any, so that an accelerator is never idle.
        device_outputs = [call_function(predict, device_params, batch) for batch in batches]
        host_outputs = [call_function(jax.device_get, outputs) for outputs in device_outputs]
        predicted_tokens, predicted_letters, losses = (
            np.pad(np.concatenate(arrays)[:row_count], ((0, 0), (1, 0)))
            for arrays in zip(*host_outputs, strict=True)
        )
        return predicted_tokens, predicted_letters, losses

    def _get_predictor(self, seq_len: int) -> _CompiledPredictor:
        with self._compilation_lock:
            if seq_len not in self._predictors_by_seq_len:
                self._predictors_by_seq_len[seq_len] = self._compile_predictor(seq_len)
            return self._predictors_by_seq_len[seq_len]

    def _compile_predictor(self, seq_len: int) -> _CompiledPredictor:
        """Compile `_predict_batch`, halving the batch size until it fits in memory."""
        is_cpu, available_bytes = self._device.platform == "cpu", devices.get_memory_limit(self._device)
        max_batch_bytes = min(available_bytes // 2, _MAX_CPU_BATCH_BYTES if is_cpu else available_bytes)
        batch_size = max(1, (_CPU_BATCH_TOKENS if is_cpu else _ACCELERATOR_BATCH_TOKENS) // seq_len)
        batch_size = min(batch_size, self._max_batch_size or batch_size)
        sharding = jax.device_put(0, self._device).sharding
        params_spec = jax.ShapeDtypeStruct((self._model.flat_size,), jnp.float32, sharding=sharding)
        while True:
            tokens_spec = jax.ShapeDtypeStruct((batch_size, seq_len), jnp.uint8, sharding=sharding)
            lowered = jax.jit(self._predict_batch).lower(params_spec, tokens_spec)
            compiled = devices.compile_for_device(self._device, lowered)
            required_bytes = devices.get_required_bytes(compiled)
            if batch_size == 1 and required_bytes > available_bytes:
                raise UserError(
                    f"The model {self._model.spec.name} requires {required_bytes / 1e9:.1f} GB for one "
                    f"string of {seq_len:,} tokens, and {available_bytes / 1e9:.1f} GB is available. "
                    "Use shorter strings."
                )
            if batch_size == 1 or required_bytes <= max_batch_bytes:
                return _CompiledPredictor(batch_size, compiled)
            batch_size //= 2

    def _predict_batch(
        self, flat_params: Float[Array, " flat_size"], tokens: UInt8[Array, "batch seq_len"]
    ) -> tuple[
        UInt8[Array, "batch seq_len-1"], UInt8[Array, "batch seq_len-1"], Float[Array, "batch seq_len-1"]
    ]:
        with jax.default_matmul_precision("highest"):
            logits = self._model.compute_logits(self._model.unflatten_params(flat_params), tokens[:, :-1])
        # A logit of -inf only masks its token, but the argmax over a NaN would be an arbitrary letter.
        is_finite = jnp.isfinite(jax.nn.logsumexp(logits, axis=-1))
        predicted_tokens = jnp.where(is_finite, logits.argmax(axis=-1), PAD).astype(jnp.uint8)
        predicted_letters = logits.at[..., MARKER_2].set(-jnp.inf).argmax(axis=-1).astype(jnp.uint8)
        losses = jnp.where(is_finite, compute_token_losses(logits, tokens[:, 1:]), jnp.nan)
        return predicted_tokens, predicted_letters, losses


@functools.lru_cache(maxsize=32)
def get_shared_evaluator(
    model: FlatModel, device: devices.Device, max_batch_size: int | None = None
) -> Evaluator:
    """A cached `Evaluator`, so that the runs of one model share its compiled functions."""
    return Evaluator(model, device, max_batch_size)


def describe_nonfinite_logits(position: int) -> str:
    """The opening clause of every message about non-finite logits at `position`."""
    return f"The model returned non-finite logits from position {position:,}"


def _call_interruptibly[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on a daemon thread, and abandon it on a stop signal: XLA cannot be interrupted."""
    future = futures.Future[Result]()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    while futures.wait([future], _POLL_INTERVAL_SECONDS).not_done:
        signals.raise_if_stop_requested()
    return future.result()
