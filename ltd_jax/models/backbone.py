"""The pre-norm residual stack around any sequence-mixing layer."""

import inspect

from flax import linen as nn

from ltd_jax.models.base import SequenceModel
from ltd_jax.models.layers import Activations, Logits, Mlp, Norm, Tokens, dropout, embed_tokens


class Backbone(SequenceModel):
    """An embedding, `layers` blocks of a mixer and an MLP, and a head. Subclass it and override `mixer`."""

    def mixer(self) -> nn.Module:
        """Create one block's causal layer, which maps [batch, time, width] to the same shape.

        An override may take the block's index, from 0, as a parameter named `layer_index`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define mixer(self), returning a Linen module.")

    def mlp(self) -> nn.Module | None:
        """Create one block's position-wise layer, or return None to omit it."""
        return Mlp()

    def norm(self) -> nn.Module:
        """Create the normalization that precedes a mixer, an MLP or the head."""
        return Norm(subtract_mean=True)

    def add_positions(self, x: Activations) -> Activations:
        """Add a position encoding to the embedded tokens `x`. The default is none."""
        return x

    @nn.compact
    def __call__(self, tokens: Tokens) -> Logits:
        x = self.add_positions(embed_tokens(self.create_embedding(), tokens, self.dtype))
        takes_index = "layer_index" in inspect.signature(self.mixer).parameters
        for layer_index in range(self.layers):
            mixer = self.mixer(**{"layer_index": layer_index} if takes_index else {})
            x = self._add_residual_branch(x, mixer, f"mixer_{layer_index}")
            if (mlp := self.mlp()) is not None:
                x = self._add_residual_branch(x, mlp, f"mlp_{layer_index}")
        return self.apply_head(self.norm().copy(name="head_norm")(x))

    def _add_residual_branch(self, x: Activations, branch: nn.Module, name: str) -> Activations:
        # Named copies keep class names out of the parameter paths.
        update = branch.copy(name=name)(self.norm().copy(name=f"{name}_norm")(x))
        if update.shape != x.shape:
            raise ValueError(
                f"{type(branch).__name__} must keep its input's shape {x.shape}, but returned {update.shape}."
            )
        return x + dropout(self, update.astype(x.dtype), self.dropout_rate)
