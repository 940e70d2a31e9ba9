"""The user's model and task of the workdirs `own` and `search`. Like those workdirs, this never changes."""

import flax.linen as nn

import ltd_jax


def twice(target):
    return "".join(letter * 2 for letter in target)


class Gru(nn.Module):
    vocab_size: int
    width: int
    layers: int
    dropout_rate: float | None = None

    @nn.compact
    def __call__(self, tokens):
        x = nn.RNN(nn.GRUCell(self.width))(nn.Embed(self.vocab_size, self.width)(tokens))
        return nn.Dense(self.vocab_size)(ltd_jax.dropout(self, x, self.dropout_rate))
