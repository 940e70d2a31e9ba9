"""The state of training: `TrainState` on the device, and `Checkpoint` on the host."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ltd_jax.models.adapters.flat_model import FlatParams


class OptimizerState(NamedTuple):
    """Flat arrays. In a group, each has a leading axis of runs."""

    first_moment: Any
    second_moment: Any
    statistics: Any = None  # SOAP only, as are the eigenbases.
    eigenbases: Any = None


class TrainState(NamedTuple):
    flat_params: Any  # Float32[parameters], or in a group float32[runs, parameters].
    opt_state: OptimizerState


@dataclass
class Checkpoint:
    """All that one run needs to resume."""

    state: TrainState
    best_params: FlatParams
    step: int = 0
    has_diverged: bool = False
    decay_start_step: int = 0  # Of early stopping's decay, or 0 if none is under way.
    token_count: int = 0
    metrics: list[dict[str, Any]] = field(default_factory=list)  # A row per validation.
    recent_losses: list[float] = field(default_factory=list)  # Of each step since the last validation.

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The stored form. Its keys, and those under "progress", are part of the workdir format."""
        progress = {
            "step": self.step,
            "diverged": self.has_diverged,
            "decay_start": self.decay_start_step,
            "tokens": self.token_count,
            "metrics": self.metrics,
            "recent_losses": self.recent_losses,
        }
        arrays = {
            "weights": self.state.flat_params,
            "first_moment": self.state.opt_state.first_moment,
            "second_moment": self.state.opt_state.second_moment,
            "statistics": self.state.opt_state.statistics,
            "eigenbases": self.state.opt_state.eigenbases,
            "best_weights": self.best_params,
            "progress": np.frombuffer(json.dumps(progress).encode(), np.uint8),
        }
        return {key: array for key, array in arrays.items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        progress = json.loads(arrays["progress"].tobytes())
        opt_state = OptimizerState(
            arrays["first_moment"],
            arrays["second_moment"],
            arrays.get("statistics"),
            arrays.get("eigenbases"),
        )
        return cls(
            TrainState(arrays["weights"], opt_state),
            best_params=arrays["best_weights"],
            step=progress["step"],
            has_diverged=progress["diverged"],
            decay_start_step=progress.get("decay_start", 0),  # Format 1 has no early stopping.
            token_count=progress["tokens"],
            metrics=progress["metrics"],
            recent_losses=progress["recent_losses"],
        )
