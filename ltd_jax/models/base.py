"""The base class of the built-in models, and the checks of their options."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ltd_jax import limits
from ltd_jax.models.layers import Activations, DropoutRate, Linear, Logits

# A count of scalars: the fixed part, and the part that each token adds, such as keys and values.
StateSize = tuple[int, int]


class SequenceModel(nn.Module):
    """A causal model from tokens to float32 logits.

    Attributes:
        vocab_size: The number of distinct tokens.
        width: The size of the embedding and of each layer's output.
        layers: The number of layers.
        dtype: The dtype of the activations. Parameters are always float32.
        dropout_rate: May be traced. None disables dropout.
        no_decay: The names of matrices that are exempt from weight decay.
        search_space: The values that a hyperparameter search tries, by field name.
    """

    vocab_size: int
    width: int
    layers: int
    dtype: DTypeLike = jnp.float32
    dropout_rate: DropoutRate = None

    no_decay: ClassVar[tuple[str, ...]] = ()
    search_space: ClassVar[dict[str, list[Any]]] = {}

    def __post_init__(self) -> None:
        self.check_options()
        super().__post_init__()

    @nn.nowrap
    def check_options(self) -> None:
        """Raise a ValueError if a field is invalid. Subclasses extend this for their own fields."""
        check_sizes(vocab_size=self.vocab_size, width=self.width, layers=self.layers)

    def get_state_size(self) -> StateSize | None:
        """The size of one sequence's state in incremental generation, or None if it is unknown."""
        return None

    def create_embedding(self) -> Float[Array, "vocab width"]:
        """Declare the embedding table. Call once, from `__call__`."""
        return self.param("embedding", nn.initializers.normal(1.0), (self.vocab_size, self.width))

    def apply_head(self, x: Activations) -> Logits:
        """Declare and apply the output layer. Call once, from `__call__`."""
        return Linear(self.vocab_size, use_bias=True, name="head")(x).astype(jnp.float32)


def check_sizes(**sizes: object) -> None:
    """Raise a ValueError unless every value of `sizes` is a positive integer."""
    for name, size in sizes.items():
        integer = limits.check_integer(name, size, minimum=1)
        if not isinstance(size, Integral):  # An array shape cannot hold 4.0.
            raise ValueError(f"{name} is the float {size!r}. Pass the integer {integer}.")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise a ValueError unless `value`, of the option `name`, is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}.")


def check_head_count(width: int, heads: int) -> None:
    """Raise a ValueError unless `heads` is a positive integer that divides `width`."""
    check_sizes(heads=heads)
    if width % heads:
        raise ValueError(f"width ({width}) must be a multiple of heads ({heads}).")
