"""The loss that training and evaluation share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ltd_jax.tasks.vocabulary import VOCAB_SIZE


def compute_token_losses(
    logits: Float[Array, "batch time vocab"], labels: Int[Array, "batch time"]
) -> Float[Array, "batch time"]:
    """The cross-entropy of each of `labels` under `logits`, in nats."""
    # Selecting by a mask, not by index, keeps a scatter out of the gradient.
    is_label = labels[..., None] == jnp.arange(VOCAB_SIZE, dtype=labels.dtype)[None, None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(axis=-1)
