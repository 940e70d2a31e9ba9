"""Computing a model's signature: its logits and gradient on fixed inputs, projected to a few numbers.

Stored signatures must stay reproducible, so a change to any constant here needs a new workdir format.
"""

import functools
import hashlib
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from ltd_jax import user_code
from ltd_jax.errors import UserError
from ltd_jax.models import probing
from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams, Params, create_run_keys
from ltd_jax.models.registry import ModelSpec
from ltd_jax.runtime import devices, signals
from ltd_jax.tasks.vocabulary import FIRST_UPPERCASE, MARKER_1, MARKER_2, START, VOCAB_SIZE, Tokens
from ltd_jax.workdir.signature import Projection, Signature, compute_relative_error

_PROBE_COUNT = 3
_MIN_PROBE_TOKENS = 80
_PROJECTION_SIZE = 6
_NOISE_SCALES = (0.1, 0.01, 0.001)
_DROPOUT_RATE = 0.25
_MIN_TOLERANCE = 2e-4
_MAX_TOLERANCE = 3e-2  # Also that of a model that computes in half precision whatever its `dtype`.
_ROUNDING_ERROR = 2e-6  # The relative error that another device or kernel may add to each operand.
_ROUNDING_MARGIN = 10

_Sketch = Float[np.ndarray, " projection_size"]


class _ProbeOutputs(NamedTuple):
    max_logit: Float[Array, ""]
    logits: Float[Array, "mode batch time vocab"]  # Normalized, in scoring mode and in training mode.
    grads: Params


class _ProbeSummary(NamedTuple):
    max_logit: float  # NaN if the gradient is not finite.
    logits: _Sketch
    gradient: Projection


@functools.lru_cache(maxsize=256)
def compute_signature(model: FlatModel, seq_len: int, has_dropout: bool) -> Signature:
    """Compute the signature of `model` on `seq_len` tokens, on this process's first device.

    Raises:
        UserError: The model cannot be differentiated, or its outputs are not finite.
        devices.OutOfMemoryError: The model does not fit on that device.
    """
    signals.raise_if_stop_requested()
    rng = np.random.RandomState(0)
    batches = [_sample_tokens(rng, seq_len) for _ in range(_PROBE_COUNT)]
    cotangent = rng.uniform(-1, 1, (*batches[0].shape, VOCAB_SIZE)).astype(np.float32)
    abstract_params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in model.shapes.items()}
    with user_code.wrap_user_errors(f"The gradient of the model {model.spec.name}", model.spec.import_scope):
        jitted = jax.jit(functools.partial(_compute_probe_outputs, model, has_dropout))
        lowered = jitted.lower(abstract_params, batches[0], cotangent)
    compiled = _compile_within_memory(model, lowered)

    def run_probe(flat_params: FlatParams, probe_index: int) -> _ProbeOutputs:
        params = model.unflatten_params(flat_params)
        with devices.unwrap_callback_errors():
            return jax.device_get(compiled(params, batches[probe_index], cotangent))

    @functools.lru_cache(maxsize=_PROBE_COUNT)
    def summarize_probe(noise_scale: float, probe_index: int) -> _ProbeSummary:
        outputs = run_probe(probing.perturb_initial_params(model, noise_scale, probe_index), probe_index)
        gradient = _project_gradient(outputs.grads)
        max_logit = float(outputs.max_logit) if np.isfinite(gradient).all() else math.nan
        return _ProbeSummary(
            max_logit, _project_arrays([outputs.logits], probe_index), _round_sketch(gradient)
        )

    def compute_max_logit(noise_scale: float) -> float:
        probe_indices = range(_PROBE_COUNT if noise_scale else 1)
        return float(np.max([summarize_probe(noise_scale, index).max_logit for index in probe_indices]))

    if (noise_scale := probing.find_stable_noise(compute_max_logit, _NOISE_SCALES)) is None:
        raise UserError(
            f"The model {model.spec.name} gives logits or gradients that are not finite on {seq_len} tokens, "
            "before any training. If it has a table of positions, make that longer."
        )
    probes = [summarize_probe(noise_scale, index) for index in range(_PROBE_COUNT)]

    # The tolerance grows with the model's sensitivity to rounding errors.
    flat_params = probing.perturb_initial_params(model, noise_scale)
    _add_rounding_errors(model, flat_params, rng)
    perturbed_logits = _project_arrays([run_probe(flat_params, 0).logits], 0)
    relative_error = compute_relative_error(tuple(probes[0].logits), tuple(perturbed_logits))
    tolerance = np.clip(_ROUNDING_MARGIN * relative_error, _MIN_TOLERANCE, _MAX_TOLERANCE)
    uses_half_precision = model.adapter.hides_half_precision or re.search(r"[x<]b?f16>", lowered.as_text())
    return Signature(
        model=model.settings,
        seq_len=seq_len,
        has_dropout=has_dropout,
        structure_hash=_hash_structure(model),
        tolerance=_MAX_TOLERANCE if uses_half_precision else float(f"{tolerance:.1g}"),
        logits=_round_sketch(np.sum([probe.logits for probe in probes], axis=0)),
        gradients=tuple(probe.gradient for probe in probes),
    )


def matches_signature(model_spec: ModelSpec, stored: Signature) -> bool:
    """Whether `model_spec` still has the signature `stored`. Raises UserError if that cannot be computed."""
    if not dict(stored.model.options).keys() <= model_spec.option_names:
        return False
    model = FlatModel(model_spec, stored.model)
    if _hash_structure(model) != stored.structure_hash:
        return False
    try:
        return stored.matches(compute_signature(model, stored.seq_len, stored.has_dropout))
    except devices.OutOfMemoryError as error:
        raise UserError(
            f"The model {model_spec.name} does not fit in memory ({error}). Use a larger machine."
        ) from None


def _compute_probe_outputs(
    model: FlatModel,
    has_dropout: bool,
    params: Params,
    tokens: UInt8[Array, "batch time"],
    cotangent: Float[Array, "batch time vocab"],
) -> _ProbeOutputs:
    def compute_training_logits(params: Params) -> Float[Array, "batch time vocab"]:
        dropout = _DROPOUT_RATE if has_dropout else None, create_run_keys(0)[1]
        return probing.normalize_logits(model.compute_logits(params, tokens, dropout=dropout))

    with jax.default_matmul_precision("highest"):
        scoring_logits = model.compute_logits(params, tokens)
        training_logits, pullback = jax.vjp(compute_training_logits, params)
        logits = jnp.stack([probing.normalize_logits(scoring_logits), training_logits])
        return _ProbeOutputs(probing.get_max_logit(scoring_logits), logits, pullback(cotangent)[0])


def _compile_within_memory(model: FlatModel, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    device = jax.local_devices()[0]
    compiled = devices.compile_for_device(device, lowered, is_optimized=False)
    # Three float32 copies of the parameters exist outside the program.
    required_bytes = devices.get_required_bytes(compiled) + 3 * 4 * model.flat_size
    if required_bytes > (available_bytes := devices.get_memory_limit(device)):
        raise devices.OutOfMemoryError(
            f"it needs {required_bytes / 1e9:.1f} GB and may use {available_bytes / 1e9:.1f} GB"
        )
    return compiled


def _sample_tokens(rng: np.random.RandomState, seq_len: int) -> Tokens:
    """A batch in the tasks' format. It cycles through a permutation of the letters, to cover most."""
    row_count = max(2, math.ceil(_MIN_PROBE_TOKENS / seq_len))
    letters = rng.permutation(np.arange(FIRST_UPPERCASE, VOCAB_SIZE, dtype=np.uint8))
    tokens = np.resize(letters, (row_count, seq_len))
    tokens[:, [seq_len // 6, seq_len // 2]] = MARKER_1
    tokens[:, 2 * seq_len // 3] = MARKER_2
    tokens[:, 0] = START
    return tokens


def _add_rounding_errors(model: FlatModel, flat_params: FlatParams, rng: np.random.RandomState) -> None:
    """Perturb the trainable elements of `flat_params` in place."""
    for name, values in model.unflatten_params(flat_params).items():
        if model.variable_specs[name].is_trainable:
            values *= 1 + _ROUNDING_ERROR * rng.uniform(-1, 1, values.shape)


def _project_arrays(arrays: Iterable[Array | np.ndarray], seed: int) -> _Sketch:
    """A count sketch: each element, times a random factor, is added to one of the sums."""
    rng, sums = np.random.RandomState(seed), np.zeros(_PROJECTION_SIZE)
    for array in arrays:
        terms = np.ravel(array) * rng.uniform(-1, 1, np.size(array))
        terms = np.pad(terms, (0, -len(terms) % _PROJECTION_SIZE)).reshape(-1, _PROJECTION_SIZE)
        sums += terms.sum(axis=0)
    return sums


def _project_gradient(grads: Params) -> _Sketch:
    """Scale up small gradients, as Adam does, unless they are only rounding errors. Then project them."""
    with np.errstate(all="ignore"):  # The caller checks that the result is finite.
        norms = {name: np.sqrt(np.square(values, dtype=np.float64).sum()) for name, values in grads.items()}
        norm_floor = 1e-3 * math.hypot(*norms.values()) or 1.0
        return _project_arrays((grads[name] / np.sqrt(norms[name] + norm_floor) for name in sorted(grads)), 0)


def _round_sketch(sketch: _Sketch) -> Projection:
    return tuple(float(f"{value:.7g}") for value in sketch)


def _hash_structure(model: FlatModel) -> str:
    matrix_names = set(model.matrix_names)
    lines = [
        f"{name} {spec.shape} {np.dtype(spec.dtype).name} {name in matrix_names}"
        for name, spec in model.variable_specs.items()
    ]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]
