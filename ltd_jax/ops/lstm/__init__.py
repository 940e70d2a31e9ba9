"""The LSTM recurrence, from a zero state. The cell state is float32."""

from functools import partial
from types import ModuleType

import jax.numpy as jnp
from jax.typing import DTypeLike

from ltd_jax.ops import hopper
from ltd_jax.ops.hopper import verification
from ltd_jax.ops.lstm import portable, shapes
from ltd_jax.ops.lstm.shapes import Bias, GateSequence, RecurrentKernel, StateSequence
from ltd_jax.ops.lstm.vjp import run_recurrence

_MAX_NARROW_WIDTH = 128  # A wider recurrent kernel does not fit in shared memory.
_MAX_WIDE_WIDTH = 8 * shapes.WIDE_UNITS_PER_BLOCK  # A cluster has at most 8 thread blocks.


def lstm_scan(input_projection: GateSequence, recurrent_kernel: RecurrentKernel, bias: Bias) -> StateSequence:
    """Compute the hidden state at every step.

    Args:
        input_projection: The input's term of the gates' preactivations, precomputed for all steps.
        recurrent_kernel: Maps the previous hidden state to its term of the preactivations.
        bias: Added to the preactivations.
    """
    seq_len, batch_size, _ = input_projection.shape
    width = len(recurrent_kernel)
    is_fused = _can_use_hopper(seq_len, batch_size, width, input_projection.dtype)
    implementation = _import_hopper_kernel(width) if is_fused else portable
    return run_recurrence(implementation, input_projection, recurrent_kernel, bias)


def _can_use_hopper(seq_len: int, batch_size: int, width: int, dtype: DTypeLike) -> bool:
    is_narrow = width <= _MAX_NARROW_WIDTH
    batch_multiple = shapes.NARROW_SEQUENCES_PER_BLOCK if is_narrow else shapes.WIDE_SEQUENCES_PER_CLUSTER
    return (
        dtype == jnp.bfloat16
        and width % 64 == 0
        and width <= _MAX_WIDE_WIDTH
        and batch_size % batch_multiple == 0
        and hopper.is_enabled(is_default=width in (64, 128, 256, 512))
        and verification.is_verified(
            "lstm", _create_comparison, seq_len=seq_len, batch_size=batch_size, width=width
        )
    )


def _import_hopper_kernel(width: int) -> ModuleType:
    from ltd_jax.ops.lstm import hopper_narrow, hopper_wide

    return hopper_narrow if width <= _MAX_NARROW_WIDTH else hopper_wide


def _create_comparison(seq_len: int, batch_size: int, width: int) -> verification.Comparison:
    input_projection, recurrent_kernel, bias = verification.sample_inputs(
        (seq_len, batch_size, 4 * width), (width, 4 * width), (1, 4 * width)
    )
    inputs = [x.astype(jnp.bfloat16) for x in (input_projection, recurrent_kernel / width**0.5, bias)]
    fused = partial(run_recurrence, _import_hopper_kernel(width))
    return verification.Comparison(fused, partial(run_recurrence, portable), inputs, tolerance=0.03)
