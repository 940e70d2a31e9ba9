"""A model's numerical signature, as it is stored and compared. `models/signing.py` computes it."""

import math
from dataclasses import dataclass
from typing import Any, Self

from ltd_jax.config.schema import ModelSettings, RunSettings

Projection = tuple[float, ...]

_GRADIENT_TOLERANCE_FACTOR = 10


@dataclass(frozen=True)
class Signature:
    """Projections of a model's logits and gradients on fixed inputs. The first three fields select those."""

    model: ModelSettings
    seq_len: int
    has_dropout: bool

    structure_hash: str  # Of the variables' names, shapes and dtypes, and of which get weight decay.
    tolerance: float  # For the logits, relative to their norm.
    logits: Projection
    gradients: tuple[Projection, ...]  # One per probe.

    def is_comparable(self, other: "Signature") -> bool:
        """Whether both were computed for the same settings and inputs."""
        return (self.model, self.seq_len, self.has_dropout) == (other.model, other.seq_len, other.has_dropout)

    def matches(self, other: "Signature") -> bool:
        """Whether two comparable signatures are equal up to rounding."""
        tolerance = min(self.tolerance, other.tolerance)
        # Rounding can move a ReLU's input across zero, where the gradient jumps, so one probe may differ.
        gradient_errors = sorted(map(compute_relative_error, self.gradients, other.gradients))
        return (
            self.structure_hash == other.structure_hash
            and compute_relative_error(self.logits, other.logits) <= tolerance
            and gradient_errors[-2] <= _GRADIENT_TOLERANCE_FACTOR * tolerance
        )

    def to_json(self) -> dict[str, Any]:
        """The signature as `config.json` and `tuned.json` store it."""
        settings = RunSettings(model=self.model).to_flat_dict()
        return {
            "model": {key: value for key, value in settings.items() if key.startswith("model.")},
            "length": self.seq_len,
            "has_dropout": self.has_dropout,
            "structure": self.structure_hash,
            "tolerance": self.tolerance,
            "logits": self.logits,
            "gradients": self.gradients,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_json`. Call this inside `layout.wrap_schema_errors`."""
        logits, *gradients = (tuple(map(float, row)) for row in (stored["logits"], *stored["gradients"]))
        if len(gradients) < 2:
            raise ValueError(f"model_signature has {len(gradients)} gradients, and needs at least 2")
        return cls(
            model=RunSettings.from_flat_dict(stored["model"]).model,
            seq_len=int(stored["length"]),
            has_dropout=bool(stored["has_dropout"]),
            structure_hash=str(stored["structure"]),
            tolerance=float(stored["tolerance"]),
            logits=logits,
            gradients=tuple(gradients),
        )


def compute_relative_error(first: Projection, second: Projection) -> float:
    """The Euclidean distance divided by the larger norm. Infinite if the lengths differ."""
    if len(first) != len(second):
        return math.inf
    return math.dist(first, second) / (max(math.hypot(*first), math.hypot(*second)) or 1)
