"""Why does a sequence model fail on long-range dependencies: the gap, the length, or the task?"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ltd_jax.api import compare, diagnose, evaluate, load, run, score
    from ltd_jax.config.loading import default_config, get_config
    from ltd_jax.errors import UserError
    from ltd_jax.models import Backbone, dropout
    from ltd_jax.models.torch_backbone import TorchBackbone as TorchBackbone
    from ltd_jax.report.results import Results
    from ltd_jax.tasks.user_tasks import get_task, with_targets

__all__ = [
    "Backbone",
    "Results",
    "UserError",
    "compare",
    "default_config",
    "diagnose",
    "dropout",
    "evaluate",
    "get_config",
    "get_task",
    "load",
    "run",
    "score",
    "with_targets",
]

# Each name is imported on first use, so that `ltd-jax --help` does not wait for JAX.
_MODULE_BY_NAME = {
    **dict.fromkeys(["compare", "diagnose", "evaluate", "load", "run", "score"], "api"),
    **dict.fromkeys(["default_config", "get_config"], "config.loading"),
    **dict.fromkeys(["Backbone", "dropout"], "models"),
    **dict.fromkeys(["get_task", "with_targets"], "tasks.user_tasks"),
    "Results": "report.results",
    "TorchBackbone": "models.torch_backbone",  # Not in __all__, because PyTorch is optional.
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'ltd_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ltd_jax.{_MODULE_BY_NAME[name]}"), name)
