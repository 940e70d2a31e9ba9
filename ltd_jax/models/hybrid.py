"""A Transformer in which a repeating pattern replaces some attention layers by recurrent ones."""

from typing import Any

from flax import linen as nn

from ltd_jax.models.base import StateSize, check_choice
from ltd_jax.models.gated_deltanet import GatedDeltaNet
from ltd_jax.models.gla import Gla
from ltd_jax.models.mamba import Mamba
from ltd_jax.models.mamba2 import Mamba2
from ltd_jax.models.transformer import Transformer

_RECURRENT_MODELS: dict[str, Any] = {
    "mamba": Mamba,
    "mamba2": Mamba2,
    "gla": Gla,
    "gated_deltanet": GatedDeltaNet,
}


class Hybrid(Transformer):
    """Every block has an MLP. The Transformer's fields apply to the attention layers, and `heads` to all.

    Attributes:
        pattern: The layers' kinds, joined by "+" and repeated up to `layers`.
        state_size: For "mamba" and "mamba2". None is each one's default.
        negative_eigenvalues: For "gated_deltanet".
    """

    positions: str = "none"  # The recurrent layers provide the order.
    pattern: str = "mamba2+attention"
    state_size: int | None = None
    negative_eigenvalues: bool = False

    no_decay = Mamba.no_decay
    search_space = {"layers": [2, 4, 6]}

    @nn.nowrap
    def check_options(self) -> None:
        super().check_options()
        kinds = self._split_pattern()
        if self.layers < len(kinds):
            raise ValueError(f"pattern={self.pattern} needs at least {len(kinds)} layers, not {self.layers}.")
        for kind in kinds:
            check_choice("Each part of pattern", kind, ["attention", *_RECURRENT_MODELS])
            if kind != "attention":
                self._create_recurrent_model(kind)

    def mixer(self, layer_index: int) -> nn.Module:  # type: ignore[override]
        kind = self._get_kind(layer_index)
        return super().mixer() if kind == "attention" else self._create_recurrent_model(kind).mixer()

    def get_state_size(self) -> StateSize:
        fixed_size = size_per_token = 0
        for kind in map(self._get_kind, range(self.layers)):
            # The size of a model that has only this kind of layer.
            sizes = (
                super().get_state_size()
                if kind == "attention"
                else self._create_recurrent_model(kind).get_state_size()
            )
            fixed_size, size_per_token = fixed_size + sizes[0], size_per_token + sizes[1]
        return fixed_size // self.layers, size_per_token // self.layers

    @nn.nowrap
    def _split_pattern(self) -> list[str]:
        return [kind.strip().lower() for kind in str(self.pattern).split("+")]

    @nn.nowrap
    def _get_kind(self, layer_index: int) -> str:
        kinds = self._split_pattern()
        return kinds[layer_index % len(kinds)]

    @nn.nowrap
    def _create_recurrent_model(self, kind: str) -> Any:
        model_class = _RECURRENT_MODELS[kind]
        options = {
            "heads": self.heads,
            "state_size": self.state_size,
            "negative_eigenvalues": self.negative_eigenvalues,
        }
        options = {
            name: value for name, value in options.items() if value is not None and hasattr(model_class, name)
        }
        return model_class(self.vocab_size, self.width, self.layers, **options, parent=None)
