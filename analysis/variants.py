"""Initializations and normalizations to try on the paper's models. `recipes.csv` has their results."""

import flax.linen as nn
from jaxtyping import Array, Float

from ltd_jax.models import lstm, mamba, transformer
from ltd_jax.models.layers import Activations, Norm
from ltd_jax.ops.attention.shapes import Heads


class SmallEmbedding:
    """A mixin that initializes the embedding with a standard deviation of 0.2 instead of 1."""

    def create_embedding(self: nn.Module) -> Float[Array, "vocab width"]:
        return self.param("embedding", nn.initializers.normal(0.2), (self.vocab_size, self.width))


class SmallEmbeddingNope(SmallEmbedding, transformer.TransformerNope):
    pass


class SmallEmbeddingMamba(SmallEmbedding, mamba.Mamba):
    pass


class SmallEmbeddingLstm(SmallEmbedding, lstm.Lstm):
    pass


class QueryKeyNormAttention(transformer.SelfAttention):
    """Applies RMSNorm to the queries and keys. Use attention="portable": "auto" skips `_attend_heads`."""

    def _attend_heads(self, query: Heads, key: Heads, value: Heads) -> Heads:
        query, key = Norm(subtract_mean=False)(query), Norm(subtract_mean=False)(key)
        return super()._attend_heads(query, key, value)


class QueryKeyNormNope(transformer.TransformerNope):
    def mixer(self) -> nn.Module:
        return QueryKeyNormAttention(self.heads, self.positions, self.conv_width, "portable")


class NormalizedLstm(lstm.Lstm):
    def read_out(self, states: Activations) -> Activations:
        return Norm(subtract_mean=True)(states)


class NormalizedLstmAttention(lstm.LstmAttention):
    def read_out(self, states: Activations) -> Activations:
        return super().read_out(Norm(subtract_mean=True)(states))
