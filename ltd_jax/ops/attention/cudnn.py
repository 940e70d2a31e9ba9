"""Causal softmax attention through cuDNN, in bfloat16 only."""

import jax
import jax.numpy as jnp

from ltd_jax.ops.attention.shapes import Heads
from ltd_jax.runtime import devices


def check_support(head_dim: int) -> None:
    """Raise a ValueError unless cuDNN supports the device and `head_dim`."""
    if not devices.has_cudnn_attention():
        raise ValueError(
            "attention='cudnn' needs an NVIDIA GPU of compute capability "
            f"{devices.CUDNN_ATTENTION_CAPABILITY} or above. Use attention='portable'."
        )
    if head_dim % 8 or head_dim > 128:
        raise ValueError(
            f"attention='cudnn' needs width / heads to be a multiple of 8 up to 128, not {head_dim}."
        )


def causal_attention(query: Heads, key: Heads, value: Heads) -> Heads:
    seq_len = query.shape[1]
    # Some cuDNN versions reject an odd length in the backward pass.
    query, key, value = (jnp.pad(x, ((0, 0), (0, seq_len % 2), (0, 0), (0, 0))) for x in (query, key, value))
    output = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
    return output[:, :seq_len]
