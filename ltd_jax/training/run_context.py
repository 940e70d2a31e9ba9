"""One run of a group, as the trainer sees it."""

import functools
from dataclasses import dataclass

from etils import epath

from ltd_jax.config.schema import RunSettings
from ltd_jax.tasks.splits import Splits
from ltd_jax.training import early_stopping
from ltd_jax.training.train_state import Checkpoint
from ltd_jax.training.train_step import Hyperparameters


@dataclass
class RunContext:
    directory: epath.Path
    settings: RunSettings
    data: Splits
    checkpoint: Checkpoint  # The trainer updates it in place.

    @property
    def final_step(self) -> int:
        return early_stopping.get_final_step(self.settings.train, self.checkpoint.decay_start_step)

    def has_ended(self, step: int) -> bool:
        """An ended run stays in its group's compiled step, but its results are no longer recorded."""
        return self.checkpoint.has_diverged or step >= self.final_step

    def get_hyperparameters(self) -> Hyperparameters:
        train = self.settings.train
        hyperparameters = Hyperparameters(
            learning_rate=train.learning_rate,
            weight_decay=train.weight_decay,
            dropout=train.dropout,
            clip_norm=train.clip_norm,
            steps=train.steps,
            batch_tokens=self._mean_batch_tokens,
            seed=self.settings.seed,
        )
        if not (decay_start_step := self.checkpoint.decay_start_step):
            return hyperparameters
        return hyperparameters._replace(
            final_step=self.final_step, decay_steps=self.final_step - decay_start_step
        )

    @functools.cached_property
    def _mean_batch_tokens(self) -> float:
        train, examples = self.settings.train, self.data.train
        token_counts = examples.seq_len - 1 if train.loss == "string" else examples.completion_length
        return train.batch_size * token_counts.mean()
