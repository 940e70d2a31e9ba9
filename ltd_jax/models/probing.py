"""Helpers for checks on an untrained model. They use `RandomState`, whose streams NumPy never changes."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ltd_jax.models.adapters.flat_model import FlatModel, FlatParams
from ltd_jax.tasks.vocabulary import VOCAB_SIZE

_MIN_LOG_PROBABILITY = -30.0
_MAX_LOGIT_GROWTH = 30


def perturb_initial_params(model: FlatModel, noise_scale: float, seed: int = 0) -> FlatParams:
    """The initial parameters plus uniform noise, since a zero-initialized gate would mask its inputs.

    The noise's standard deviation is `noise_scale`, times the root mean square for a matrix.
    """
    flat_params, rng = model.init_flat_params(0).copy(), np.random.RandomState(seed)
    for name, values in model.unflatten_params(flat_params).items():
        spec = model.variable_specs[name]
        if spec.is_trainable and values.size:
            magnitude = (np.sqrt(np.mean(values**2)) or spec.shape[-1] ** -0.5) if spec.is_matrix else 1.0
            values += noise_scale * magnitude * rng.uniform(-(3**0.5), 3**0.5, values.shape)
    return flat_params


def find_stable_noise(
    compute_max_logit: Callable[[float], float], noise_scales: Sequence[float]
) -> float | None:
    """The first of `noise_scales` at which the logits do not diverge, as a recurrence's can, or else 0.

    Returns None if `compute_max_logit(0)` is not finite.
    """
    if not np.isfinite(unperturbed_max_logit := compute_max_logit(0.0)):
        return None
    limit = _MAX_LOGIT_GROWTH * max(1.0, unperturbed_max_logit)
    return next((scale for scale in noise_scales if compute_max_logit(scale) <= limit), 0.0)


def get_max_logit(logits: Float[Array, "batch time vocab"]) -> Float[Array, ""]:
    """The largest magnitude of any position's log-sum-exp, which stays finite if some tokens are masked."""
    return jnp.abs(jax.nn.logsumexp(logits, axis=-1)).max()


def normalize_logits(logits: Float[Array, "batch time vocab"]) -> Float[Array, "batch time vocab"]:
    """Log-probabilities relative to the uniform distribution, clipped so that no masked token dominates."""
    return jnp.maximum(jax.nn.log_softmax(logits), _MIN_LOG_PROBABILITY) + np.float32(np.log(VOCAB_SIZE))
