"""Ending a run that validation shows to be solved, after a short decay of its learning rate.

At a high learning rate, noise keeps a model that has learned its task a few points below 100%. So a nearly
solved run starts a trial decay. It stops if that solves it, and otherwise returns to its schedule.
A plateau never stops a run: on `odd`, models stay at the copying score for thousands of steps, then rise.
"""

from ltd_jax.config.schema import TrainSettings

DECAY_ACCURACY = 95.0  # In percent, on validation.
SOLVED_ACCURACY = 99.5
_MIN_DECAY_FRACTION = 0.1  # Of the steps taken before the decay.


def can_start_decay(settings: TrainSettings, step: int) -> bool:
    """Whether the decay may start at `step`. It never does during the curriculum."""
    return settings.early_stopping and settings.curriculum_steps <= step < settings.steps


def update_decay_start(settings: TrainSettings, decay_start_step: int, step: int, accuracy: float) -> int:
    """The step at which the current decay began, or 0 for none, given the validation at `step`."""
    if not can_start_decay(settings, step):
        return decay_start_step
    if not decay_start_step:
        return step if accuracy >= DECAY_ACCURACY else 0
    has_failed = step == get_final_step(settings, decay_start_step) and accuracy < SOLVED_ACCURACY
    return 0 if has_failed else decay_start_step


def get_final_step(settings: TrainSettings, decay_start_step: int) -> int:
    """The validation step at which the decay ends, or without one (`decay_start_step` of 0) the last step."""
    if not decay_start_step:
        return settings.steps
    min_step = decay_start_step * (1 + _MIN_DECAY_FRACTION)
    return next((step for step in settings.validation_steps if step >= min_step), settings.steps)
