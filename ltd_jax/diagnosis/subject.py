"""What a diagnosis needs of a model: which examples it answers correctly."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool

from ltd_jax.tasks.examples import Examples

Mask = Bool[np.ndarray, " count"]


class ProbeUnavailableError(Exception):
    """Examples cannot be scored, which says nothing about accuracy. The message is the cause."""


class Responses(NamedTuple):
    """A model's greedy answers, compared with the examples' completions."""

    is_exact: Mask
    has_correct_letters: Mask  # It would be exact if it ended at the right step.
    has_correct_size: Mask
    is_truncated: Mask  # It ended early, so that its later letters are unobserved.


class Subject(Protocol):
    # Whether every letter is observed given the true prefix, even after an error or an early end.
    is_teacher_forced: bool

    def respond(self, examples: Examples) -> Responses:
        """Raises ProbeUnavailableError if `examples` cannot be scored."""
