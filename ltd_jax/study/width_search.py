"""Finding the width at which a model is nearest to a given parameter count."""

import bisect
import dataclasses
import functools

from ltd_jax import limits
from ltd_jax.config.schema import ModelSettings
from ltd_jax.errors import UserError
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import ModelSpec

_MAX_SKIPPED_WIDTHS = 64  # A model may reject widths, such as those that its head count does not divide.


@functools.lru_cache(maxsize=256)
def find_nearest_width(model_spec: ModelSpec, settings: ModelSettings, param_count: int) -> int:
    """Raises a UserError if the model accepts no width."""

    @functools.cache
    def find_valid_model(start_width: int, direction: int) -> FlatModel | None:
        for width in range(start_width, max(0, start_width + direction * _MAX_SKIPPED_WIDTHS), direction):
            model = FlatModel(model_spec, dataclasses.replace(settings, width=width))
            try:
                model.shapes  # noqa: B018
            except UserError:
                continue
            return model
        return None

    def is_large_enough(width: int) -> bool:
        model = find_valid_model(width, 1)
        return model is None or model.param_count >= param_count

    upper_bound = 16
    while upper_bound < limits.MAX_WIDTH and not is_large_enough(upper_bound):
        upper_bound *= 2
    width = bisect.bisect_left(range(upper_bound + 1), True, lo=1, key=is_large_enough)
    candidates = [model for model in (find_valid_model(width - 1, -1), find_valid_model(width, 1)) if model]
    if not candidates:
        FlatModel(model_spec, settings).shapes  # noqa: B018  # A model that never builds raises here.
        raise UserError(
            f"The model {model_spec.name} refuses every width from 1 to {_MAX_SKIPPED_WIDTHS}, so "
            "model.parameters cannot choose one. Give model.width."
        )
    return min(candidates, key=lambda model: abs(model.param_count - param_count)).settings.width
