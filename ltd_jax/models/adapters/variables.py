"""How one of a module's variables is stored in the flat float32 vector."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

_HALF_WORD_BITS = 16


@dataclass(frozen=True)
class VariableSpec:
    """A variable's shape and dtype in the module, and its float32 encoding.

    A complex or integer variable is stored with a leading axis of size 2. It holds the real and imaginary
    parts, whose gradients are the conjugate of JAX's complex gradient, or the high and low 16 bits, which
    float32 represents exactly.
    """

    shape: tuple[int, ...]
    dtype: Any
    is_trainable: bool = True
    stack_axes: tuple[int, ...] = ()  # Added by nn.scan or nn.vmap.
    is_output_axis_first: bool = False  # As in PyTorch's and Equinox's matrices. In Flax's it is last.
    is_decay_exempt: bool = False

    @property
    def is_complex(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.complexfloating)

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.is_real else (2, *self.shape)

    @property
    def stored_stack_axes(self) -> tuple[int, ...]:
        return self.stack_axes if self.is_real else (0, *(axis + 1 for axis in self.stack_axes))

    @property
    def stored_matrix_axes(self) -> tuple[int, ...]:
        """The axes that are not stacked: the input axes, and then the output axis."""
        axes = [axis for axis in range(len(self.stored_shape)) if axis not in self.stored_stack_axes]
        return (*axes[1:], *axes[:1]) if self.is_output_axis_first else tuple(axes)

    @property
    def is_matrix(self) -> bool:
        return self.is_trainable and len(self.shape) - len(self.stack_axes) > 1

    @property
    def file_dtype(self) -> np.dtype:
        """Its dtype in `weights.npz`. Half-precision parameters are trained and saved in float32."""
        return np.dtype(np.float32 if self.is_real else np.complex64 if self.is_complex else self.dtype)

    def encode(self, value: Shaped[Array | np.ndarray, "*shape"]) -> Any:
        """Convert `value` to float32 of `stored_shape`. A NumPy array stays on the host."""
        if self.is_real:
            return value.astype(np.float32)
        xp = jnp if isinstance(value, jax.Array) else np
        if self.is_complex:
            return xp.stack([value.real, value.imag]).astype(np.float32)
        bits = value.astype(np.uint32)
        return xp.stack([bits >> _HALF_WORD_BITS, bits % (1 << _HALF_WORD_BITS)]).astype(np.float32)

    def decode(self, stored: Float[Array | np.ndarray, "*stored"]) -> Any:
        """The inverse of `encode`, in `file_dtype`."""
        if self.is_real:
            return stored
        if self.is_complex:
            return (stored[0] + 1j * stored[1]).astype(self.file_dtype)
        high_bits, low_bits = stored.astype(np.uint32)
        return (high_bits << _HALF_WORD_BITS | low_bits).astype(self.file_dtype)


def find_stack_axes(shape: tuple[int, ...], unstacked_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of `shape` that `unstacked_shape` lacks, chosen as far left as possible."""
    unmatched_sizes, axes = list(unstacked_shape), list[int]()
    for axis in reversed(range(len(shape))):
        if unmatched_sizes and shape[axis] == unmatched_sizes[-1]:
            unmatched_sizes.pop()
        else:
            axes.insert(0, axis)
    return () if unmatched_sizes else tuple(axes)  # Sizes stay unmatched if nn.map_variables reshapes.
