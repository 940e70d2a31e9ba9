"""Checks that a model is causal. Teacher-forced scoring would give 100% to one that reads later tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from ltd_jax.errors import UserError
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.models import probing
from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.runtime import devices
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.vocabulary import MARKER_1, PAD, START, VOCAB_SIZE, Tokens

_MAX_PROBE_SEQ_LEN = 192
_MAX_PREFIX_COUNT = 48
_NOISE_SCALES = (0.3, 0.03, 0.003)
_DECODING_SAMPLE_SIZE = 128
# Relative to the largest logit. Rounding depends on the input's shape and, in an FFT, on later tokens.
_SAME_SHAPE_TOLERANCE = 1e-4
_OTHER_SHAPE_TOLERANCE = 2e-3
_HALF_PRECISION_TOLERANCE = 5e-2

# Maps parameters and tokens to the largest logit and the normalized logits.
_Probe = Callable[[FlatParams, Tokens], tuple[float, Float[np.ndarray, "batch seq_len vocab"]]]


@functools.lru_cache(maxsize=256)
def check_causality(model: FlatModel, max_seq_len: int) -> None:
    """Test the untrained `model`, whose inputs will have at most `max_seq_len` tokens.

    Raises:
        UserError: the logits are not finite, or depend on later tokens, on padding or on other rows.
    """
    seq_len = min(max_seq_len, _MAX_PROBE_SEQ_LEN)
    prefix_lengths = np.unique(np.linspace(1, seq_len - 1, _MAX_PREFIX_COUNT).astype(int))
    tokens, other_tokens = np.random.default_rng(0).integers(
        MARKER_1, VOCAB_SIZE, (2, len(prefix_lengths), seq_len), dtype=np.uint8
    )
    tokens[:, 0] = START
    probe = _create_probe(model)
    flat_params = _find_probe_params(model, probe, tokens, max_seq_len)
    _, expected_logits = probe(flat_params, tokens)

    def check_invariance(
        cause: str, modified_tokens: Tokens, mask: Bool[np.ndarray, "batch seq_len"]
    ) -> None:
        """Raise if `modified_tokens` change the logits at the positions in `mask`."""
        modified_seq_len = modified_tokens.shape[1]
        is_same_shape = modified_seq_len == seq_len
        tolerance = _SAME_SHAPE_TOLERANCE if is_same_shape else _OTHER_SHAPE_TOLERANCE
        if model.adapter.hides_half_precision and not is_same_shape:
            tolerance = _HALF_PRECISION_TOLERANCE
        _, actual_logits = probe(flat_params, modified_tokens)
        difference = (actual_logits - expected_logits[:, :modified_seq_len])[mask[:, :modified_seq_len]]
        if np.abs(difference).max() <= tolerance * np.abs(expected_logits).max():  # False for NaN.
            return
        if model.adapter.has_scoring_noise and not is_same_shape:
            raise UserError(
                f"The model {model.spec.name} draws random numbers when scored, so its logits are not "
                "deterministic. Apply dropout and noise only in training: if a `train` argument of __call__ "
                "is true or, in PyTorch, if self.training is."
            )
        raise UserError(
            f"The model {model.spec.name} is not causal: a string's logits depend on {cause}. "
            "Each position may use only itself and earlier positions: check masks, convolution padding, "
            "pooling and normalization."
        )

    is_prefix = np.arange(seq_len) < prefix_lengths[:, None]
    is_first_row = np.zeros_like(is_prefix)
    is_first_row[0] = True
    check_invariance(
        "the other strings in its batch", np.where(is_first_row, tokens, other_tokens), is_first_row
    )
    check_invariance("later tokens", np.where(is_prefix, tokens, other_tokens), is_prefix)
    check_invariance("the PAD tokens after it", np.where(is_prefix, tokens, PAD), is_prefix)
    check_invariance("the padded sequence length", tokens[:, : seq_len // 2], np.ones_like(is_prefix))


def check_decoding(
    model_name: str,
    evaluator: Evaluator,
    flat_params: FlatParams,
    examples: Examples,
    is_correct: Bool[np.ndarray, " count"],
) -> None:
    """Compare greedy decoding of a sample of `examples` with `is_correct`, their teacher-forced scores.

    Raises:
        UserError: the two disagree, so the trained model reads later tokens.
    """
    if not len(examples):
        return
    rows = np.random.RandomState(0).permutation(len(examples))[:_DECODING_SAMPLE_SIZE]
    sample = examples[rows]
    completions = evaluator.generate_completions(flat_params, sample, sample.completion_length)
    is_exact_match = np.array(
        [actual == expected for actual, (_, expected) in zip(completions, sample.to_texts(), strict=True)]
    )
    if mismatch_count := int((is_exact_match != is_correct[rows]).sum()):
        raise UserError(
            f"The trained model {model_name} is not causal: on {mismatch_count} of {len(rows)} test strings, "
            "decoding from the prompt disagrees with the teacher-forced score, so no score was saved. "
            "Remove its dependence on later tokens."
        )


def _create_probe(model: FlatModel) -> _Probe:
    @jax.jit
    def compute_outputs(
        flat_params: Float[Array, " flat_size"], tokens: UInt8[Array, "batch seq_len"]
    ) -> tuple[Float[Array, ""], Float[Array, "batch seq_len vocab"]]:
        with jax.default_matmul_precision("highest"):
            logits = model.compute_logits(model.unflatten_params(flat_params), tokens)
        return probing.get_max_logit(logits), probing.normalize_logits(logits)

    compiled_by_shape: dict[tuple[int, ...], Any] = {}

    def run_probe(flat_params: FlatParams, tokens: Tokens) -> Any:
        if tokens.shape not in compiled_by_shape:
            compiled_by_shape[tokens.shape] = devices.compile_for_device(
                jax.local_devices()[0], compute_outputs.lower(flat_params, tokens), is_optimized=False
            )
        with devices.unwrap_callback_errors():
            return jax.device_get(compiled_by_shape[tokens.shape](flat_params, tokens))

    return run_probe


def _find_probe_params(model: FlatModel, probe: _Probe, tokens: Tokens, max_seq_len: int) -> FlatParams:
    """Perturb the initial parameters, because a zero-initialized layer would hide a dependence."""

    def get_max_logit(noise_scale: float) -> float:
        return probe(probing.perturb_initial_params(model, noise_scale), tokens)[0]

    noise_scale = probing.find_stable_noise(get_max_logit, _NOISE_SCALES)
    longest_tokens = tokens if max_seq_len == tokens.shape[1] else np.resize(tokens, (1, max_seq_len))
    if noise_scale is None or not np.isfinite(probe(model.init_flat_params(0), longest_tokens)[0]):
        raise UserError(
            f"The logits of the model {model.spec.name} are not finite on {max_seq_len:,} tokens, before any "
            "training. If it has a position table, increase the table's length."
        )
    return probing.perturb_initial_params(model, noise_scale)
