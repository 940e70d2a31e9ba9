"""How training reports its progress, and learns that it should stop."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class ProgressEvent:
    """A change in the state of the runs in `run_names`. A field at its default carries no information."""

    run_names: tuple[str, ...]
    step: int | None = None
    token_count: int = 0  # Of the steps since the previous event.
    seconds: float = 0.0  # The duration of those steps.
    loss: float | None = None
    accuracy: float | None = None
    saved_step: int | None = None  # Of the newest checkpoint, or 0 if there is none.
    has_unsaved_steps: bool = False
    is_finished: bool = False


class Monitor(Protocol):
    """Both methods may be called from any thread."""

    def should_stop(self) -> bool: ...
    def report_progress(self, event: ProgressEvent) -> None: ...
