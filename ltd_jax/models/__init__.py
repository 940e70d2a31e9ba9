"""The built-in architectures: causal Linen modules from int[batch, time] to float32[batch, time, vocab]."""

from flax import linen as nn

from ltd_jax.models.backbone import Backbone
from ltd_jax.models.gated_deltanet import GatedDeltaNet
from ltd_jax.models.gla import Gla
from ltd_jax.models.hybrid import Hybrid
from ltd_jax.models.layers import dropout
from ltd_jax.models.lstm import Lstm, LstmAttention
from ltd_jax.models.mamba import Mamba
from ltd_jax.models.mamba2 import Mamba2
from ltd_jax.models.pointer import Pointer
from ltd_jax.models.transformer import Transformer, TransformerNope

MODELS: dict[str, type[nn.Module]] = {
    "lstm": Lstm,
    "lstm_attention": LstmAttention,
    "transformer": Transformer,
    "transformer_nope": TransformerNope,
    "mamba": Mamba,
    "pointer": Pointer,
    "mamba2": Mamba2,
    "gla": Gla,
    "gated_deltanet": GatedDeltaNet,
    "hybrid": Hybrid,
}

__all__ = ["MODELS", "Backbone", "dropout"]
