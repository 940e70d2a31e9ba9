"""The Flax NNX adapter."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from ltd_jax.models.adapters.base import SIZE_FIELDS
from ltd_jax.models.adapters.stateful import Leaf, StatefulAdapter, is_variable


class NnxAdapter(StatefulAdapter):
    """Each `nnx.Param` is trained, and every other array is a constant."""

    required_fields = (*SIZE_FIELDS, "rngs")
    has_stateful_generators = True

    def get_random_fields(self, key: PRNGKeyArray) -> dict[str, Any]:
        return {"rngs": nnx.Rngs(key)}

    def list_leaves(self, module: Any) -> list[Leaf]:
        leaves = []
        for path, node in _list_array_nodes(module):
            name = "/".join(map(str, path))
            if isinstance(node, nnx.BatchStat):
                raise self.make_mutable_state_error(f"{name} is a batch statistic.")
            leaves.append(Leaf(name, _get_array(node), isinstance(node, nnx.Param)))
        return leaves

    def run_module(
        self,
        module: Any,
        values: Sequence[Array],
        tokens: Int[Array, "batch time"],
        is_training: bool,
        key: PRNGKeyArray,
    ) -> Any:
        paths = [path for path, _ in _list_array_nodes(module)]
        nnx.update(module, nnx.from_flat_state(dict(zip(paths, values, strict=True))))
        (module.train if is_training else module.eval)()
        return module(tokens, **self.get_call_arguments(is_training, key))


def _list_array_nodes(module: Any) -> list[tuple[Any, Any]]:
    """Each path with its `nnx.Variable` or plain array. A shared variable is listed once."""
    return [
        (path, node)
        for path, node in nnx.to_flat_state(nnx.state(module))
        if not isinstance(node, nnx.RngState) and is_variable(_get_array(node))
    ]


def _get_array(node: Any) -> Any:
    """None for a variable that holds no single array, such as the absent bias of a layer."""
    leaves = jax.tree.leaves(node)
    if len(leaves) != 1:
        return None
    return jnp.asarray(leaves[0]) if isinstance(leaves[0], float) else leaves[0]
