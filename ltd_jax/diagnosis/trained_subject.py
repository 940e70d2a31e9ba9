"""A model that gives logits, as the subject of a diagnosis."""

from dataclasses import dataclass

import numpy as np

from ltd_jax.diagnosis.subject import ProbeUnavailableError, Responses
from ltd_jax.errors import UserError
from ltd_jax.evaluation.evaluator import Evaluator, Scores
from ltd_jax.models.adapters.flat_model import FlatParams
from ltd_jax.tasks.examples import Examples


@dataclass
class TrainedSubject:
    evaluator: Evaluator
    flat_params: FlatParams
    is_teacher_forced = True

    def respond(self, examples: Examples) -> Responses:
        scores = self.score_examples(examples)
        return Responses(
            is_exact=scores.is_correct,
            has_correct_letters=scores.has_correct_letters,
            has_correct_size=np.ones(len(examples), bool),
            is_truncated=np.zeros(len(examples), bool),
        )

    def score_examples(self, examples: Examples) -> Scores:
        """Raises ProbeUnavailableError past a position table or the device's memory."""
        try:
            scores = self.evaluator.score_examples(self.flat_params, examples)
        except UserError as error:
            raise ProbeUnavailableError(str(error).rstrip(".")) from None
        if scores.is_nonfinite.any():
            raise ProbeUnavailableError("the model returned non-finite logits")
        return scores
