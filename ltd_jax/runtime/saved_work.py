"""What a command has saved so far, for its final message. Only a completed write counts."""

import collections
from collections.abc import Sequence

_MAX_LISTED_NAMES = 3


class SavedWork:
    """Other threads record while the watchdog describes, so each record is a single assignment."""

    def __init__(self) -> None:
        self.note = ""  # Replaces the list of runs, in a process that does not itself save runs.
        self.default_description = "Nothing new was saved, and no finished work was lost."
        self._checkpoints: dict[str, tuple[int, bool]] = {}
        self._finished: set[str] = set()

    def record_checkpoint(self, run_name: str, step: int, has_unsaved_steps: bool) -> None:
        """`step` is that of the run's newest checkpoint, or 0 if it has none."""
        self._checkpoints[run_name] = step, has_unsaved_steps

    def record_finished(self, run_name: str) -> None:
        self._finished.add(run_name)

    def describe(self) -> str:
        """Complete sentences, or an empty string if the command has neither saved nor lost anything."""
        finished, names_by_state = self._finished.copy(), collections.defaultdict(list)
        for name, state in sorted(self._checkpoints.copy().items()):
            if name not in finished:
                names_by_state[state].append(name)
        saved, unsaved = [], []
        for (step, has_unsaved_steps), names in names_by_state.items():
            if step:
                saved.append(f"{_join_names(names)} at step {step:,}")
            if has_unsaved_steps:
                unsaved.append(f"{_join_names(names)} after step {step:,}")
        clauses = {
            "Finished": _join_names(sorted(finished)),
            "Saved": "; ".join(saved),
            "Not saved": "; ".join(unsaved),
        }
        return self.note or " ".join(f"{label}: {text}." for label, text in clauses.items() if text)

    def format_stop_message(self) -> str:
        return f"Stopped. {self.describe() or self.default_description} Run the same command to resume."


def _join_names(names: Sequence[str]) -> str:
    remainder = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + remainder
