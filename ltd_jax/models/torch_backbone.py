"""`Backbone` in PyTorch. Given the same weights and an equivalent mixer, the two compute the same logits."""

import dataclasses
import inspect
import math
from typing import Any

from ltd_jax.errors import UserError
from ltd_jax.user_code import describe_missing_extra

try:
    import torch
except ModuleNotFoundError:
    raise UserError(f"TorchBackbone needs the package torch. {describe_missing_extra('torch')}") from None

from jaxtyping import Float, Int
from torch import Tensor, nn

Activations = Float[Tensor, "batch time width"]

_TRUNCATED_NORMAL_STD = 0.87962566103423978  # Of a standard normal distribution within ±2.


@dataclasses.dataclass(eq=False, repr=False)
class TorchBackbone(nn.Module):
    """An embedding, `layers` blocks of a mixer and an MLP, and a head. Subclass it and override `mixer`.

    A subclass is a dataclass, as a Linen module is, so each annotated attribute is a model option.
    """

    vocab_size: int
    width: int
    layers: int
    dropout_rate: float = 0.0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        dataclasses.dataclass(cls, init="__init__" not in vars(cls), eq=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        self.embedding = nn.Embedding(self.vocab_size, self.width)
        self._branch_names: list[str] = []
        takes_index = "layer_index" in inspect.signature(self.mixer).parameters
        for layer_index in range(self.layers):
            mixer = self.mixer(**{"layer_index": layer_index} if takes_index else {})
            self._add_branch(f"mixer_{layer_index}", mixer)
            if (mlp := self.mlp()) is not None:
                self._add_branch(f"mlp_{layer_index}", mlp)
        self.head_norm, self.head = self.norm(), _create_linear(self.width, self.vocab_size, has_bias=True)

    def mixer(self) -> nn.Module:
        """Create one block's causal layer, from [batch, time, width] to that, alone or first in a tuple.

        An override may declare a parameter `layer_index`, which receives the block's index from 0.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mixer(self), returning an nn.Module.")

    def mlp(self) -> nn.Module | None:
        """Create one block's position-wise layer, or return None to omit it."""
        return _Mlp(self.width)

    def norm(self) -> nn.Module:
        """Create the normalization that precedes a mixer, an MLP or the head."""
        return nn.LayerNorm(self.width, bias=False)

    def add_positions(self, x: Activations) -> Activations:
        """Add a position encoding to the embedded tokens `x`. The default is none."""
        return x

    def forward(self, tokens: Int[Tensor, "batch time"]) -> Float[Tensor, "batch time vocab"]:
        x = self.add_positions(self.embedding(tokens))
        for name in self._branch_names:
            branch = getattr(self, name)
            update = branch(getattr(self, f"{name}_norm")(x))
            update = update[0] if isinstance(update, tuple) else update
            if update.shape != x.shape:
                raise ValueError(
                    f"{type(branch).__name__} must keep its input's shape {tuple(x.shape)}, "
                    f"but returned {tuple(update.shape)}."
                )
            x = x + nn.functional.dropout(update, self.dropout_rate, self.training)
        return self.head(self.head_norm(x))

    def _add_branch(self, name: str, branch: nn.Module) -> None:
        self.add_module(f"{name}_norm", self.norm())
        self.add_module(name, branch)
        self._branch_names.append(name)


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = _create_linear(width, 4 * width), _create_linear(4 * width, width)

    def forward(self, x: Activations) -> Activations:
        return self.down(torch.relu(self.up(x)))


def _create_linear(input_size: int, output_size: int, has_bias: bool = False) -> nn.Linear:
    """With Flax's initializers: LeCun normal, and a zero bias."""
    linear, std = (
        nn.Linear(input_size, output_size, has_bias),
        1 / math.sqrt(input_size) / _TRUNCATED_NORMAL_STD,
    )
    nn.init.trunc_normal_(linear.weight, std=std, a=-2 * std, b=2 * std)
    if has_bias:
        nn.init.zeros_(linear.bias)
    return linear
