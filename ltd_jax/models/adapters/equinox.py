"""The Equinox adapter. It is imported only for an Equinox model."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ltd_jax.errors import UserError
from ltd_jax.models.adapters.base import SIZE_FIELDS, get_path_names
from ltd_jax.models.adapters.stateful import Leaf, StatefulAdapter, is_variable
from ltd_jax.tasks.vocabulary import VOCAB_SIZE


class EquinoxAdapter(StatefulAdapter):
    """By Equinox's conventions, each real or complex array is trained, and a module maps one sequence."""

    required_fields = (*SIZE_FIELDS, "key")
    is_output_axis_first = True
    package_name = "equinox"

    def get_random_fields(self, key: PRNGKeyArray) -> dict[str, Any]:
        return {"key": key}

    def list_leaves(self, module: Any) -> list[Leaf]:
        leaves = []
        for path, value in jax.tree.leaves_with_path(
            module, lambda node: isinstance(node, eqx.nn.StateIndex)
        ):
            name = "/".join(get_path_names(path))
            if isinstance(value, eqx.nn.StateIndex):
                raise self.make_mutable_state_error(f"{name} is a StateIndex.")
            if is_variable(value):
                leaves.append(Leaf(name, value, jnp.issubdtype(value.dtype, jnp.inexact)))
        return leaves

    def run_module(
        self,
        module: Any,
        values: Sequence[Array],
        tokens: Int[Array, "batch time"],
        is_training: bool,
        key: PRNGKeyArray,
    ) -> Any:
        remaining_values = iter(values)
        module = jax.tree.map(lambda leaf: next(remaining_values) if is_variable(leaf) else leaf, module)
        # Only in scoring, because a layer that the constructor put in inference mode stays in it.
        module = module if is_training else eqx.nn.inference_mode(module)

        def run_sequence(sequence: Int[Array, " time"], sequence_key: PRNGKeyArray) -> Any:
            logits = module(sequence, **self.get_call_arguments(is_training, sequence_key))
            if (shape := getattr(logits, "shape", type(logits).__name__)) != (len(sequence), VOCAB_SIZE):
                raise UserError(
                    f"The model {self.name} returned {shape} for tokens of shape {sequence.shape}. "
                    "An Equinox module maps one sequence to logits of shape [time, vocab_size]."
                )
            return logits

        return jax.vmap(run_sequence)(tokens, jax.random.split(key, len(tokens)))
