"""Wilson's interval in closed form, which spares `Results` the second that statsmodels takes to load."""

from statistics import NormalDist
from typing import Any

_Z = NormalDist().inv_cdf(0.975)


def compute_wilson_bounds(accuracy: Any, example_count: Any) -> tuple[Any, Any]:
    """Return the 95% bounds of `accuracy`, in percent. Both arguments are scalars or aligned arrays."""
    fraction, correction = accuracy / 100, _Z**2 / example_count
    center = (fraction + correction / 2) / (1 + correction)
    half_width = (correction * fraction * (1 - fraction) + correction**2 / 4) ** 0.5 / (1 + correction)
    return 100 * (center - half_width), 100 * (center + half_width)
