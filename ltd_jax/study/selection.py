"""Resolving the tasks and the models that a config lists."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ltd_jax.errors import UserError
from ltd_jax.tasks.registry import Task

if TYPE_CHECKING:
    from ltd_jax.models.registry import ModelSpec


def resolve_components[Component: (Task, "ModelSpec")](
    value: Any,
    kind: str,
    load: Callable[[Any], Component],
    can_take_name: Callable[[Component, str], bool] = lambda component, name: True,
) -> list[Component]:
    """Load each task or model that `value` lists.

    Args:
        value: names with commas, an object, or a list of either.
        kind: "task" or "model", for error messages.
        load: returns the component for one name or object.
        can_take_name: an object gets the first name that this accepts, so that in a notebook an edited `Gru`
            becomes `Gru_v2`.
    """
    references: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        for reference in map(str.strip, item.split(",")) if isinstance(item, str) else [item]:
            if reference not in references:
                references.append(reference)
    components: dict[str, Component] = {}
    for reference in references:
        component = load(reference)
        if not (component.is_built_in or isinstance(reference, str)):
            suffixes = itertools.chain([""], (f"_v{number}" for number in itertools.count(2)))
            suffix = next(suffix for suffix in suffixes if can_take_name(component, component.name + suffix))
            component = dataclasses.replace(component, name=component.name + suffix)
        if components.setdefault(component.name, component) != component:
            raise UserError(f"Two different {kind}s are called {component.name}. Rename one.")
    if not components:
        raise UserError(f"The config names no {kind}. Give at least one.")
    return list(components.values())
