"""How far a diagnosis searches each factor."""

from ltd_jax import limits
from ltd_jax.config.schema import DataSettings
from ltd_jax.workdir.diagnosis import Caps

_MIN_FULL_CAPS = Caps(gap=1_024, padding=1_024, length=128)


def get_bounded_caps(settings: DataSettings) -> Caps:
    """For the end of a study: 4 times the trained gap and twice the trained length, or the test ranges."""
    gap = min(max(4 * settings.max_gap, settings.test_gap), limits.MAX_GAP)
    return Caps(
        gap=gap,
        # The padding is the gap's control, so it must reach the same prompt sizes.
        padding=min(settings.max_padding + gap - settings.max_gap, limits.MAX_GAP),
        length=min(max(2 * settings.max_length, settings.test_length), limits.MAX_LENGTH),
    )


def get_full_caps(
    settings: DataSettings, gap: int | None = None, padding: int | None = None, length: int | None = None
) -> Caps:
    """The caps of `ltd-jax diagnose`. An argument that is not None replaces its default.

    Raises:
        UserError: a given cap is within the training range or, for the length, the test range.
    """
    defaults = merge_caps(get_bounded_caps(settings), _MIN_FULL_CAPS)

    def resolve_cap(name: str, value: int | None, minimum: int, maximum: int) -> int:
        default = getattr(defaults, name)
        return default if value is None else limits.check_integer(f"--max-{name}", value, minimum, maximum)

    return Caps(
        gap=resolve_cap("gap", gap, settings.max_gap + 1, limits.MAX_GAP),
        padding=resolve_cap("padding", padding, settings.max_padding + 1, limits.MAX_GAP),
        # A task need not have every length, but it has one in its test range.
        length=resolve_cap("length", length, settings.test_length, limits.MAX_LENGTH),
    )


def merge_caps(first: Caps, second: Caps) -> Caps:
    """The larger cap for each factor."""
    return Caps(
        gap=max(first.gap, second.gap),
        padding=max(first.padding, second.padding),
        length=max(first.length, second.length),
    )
