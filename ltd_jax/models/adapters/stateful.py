"""`StatefulAdapter`: the base for NNX and Equinox, whose module instances hold their variables.

Each trace constructs the module, so that its constructor gets that call's precision, dropout rate and key,
and then replaces its variables. The compiler removes the unused initializers.
"""

import abc
import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ltd_jax.errors import UserError
from ltd_jax.models.adapters import base
from ltd_jax.models.adapters.base import Dropout, Params
from ltd_jax.models.adapters.traced import TracedAdapter
from ltd_jax.models.adapters.variables import VariableSpec

_MODE_FLAGS = base.MODE_FLAGS | {"inference": False, "enable_dropout": True}


class Leaf(NamedTuple):
    """One variable of a module instance."""

    path: str
    value: Any
    is_trainable: bool

    @property
    def name(self) -> str:
        return self.path if self.is_trainable else f"constants:{self.path}"


class StatefulAdapter(TracedAdapter):
    is_output_axis_first: ClassVar[bool] = False  # In the framework's own matrices.
    has_stateful_generators: ClassVar[bool] = False  # If not, a key that a module stores is a constant.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._needs_concrete_values = False
        try:
            self._trace_variables()
        except jax.errors.JAXTypeError:
            self._needs_concrete_values = True  # The constructor computes, say, float(jnp.sqrt(width)).
            self._trace_variables()
        if not any(spec.is_trainable for spec in self.variable_specs.values()):
            raise UserError(f"The model {self.name} has no parameters. Assign its layers to attributes.")
        base.try_seq_lens(self._trace_forward_pass, base.SEQ_LEN_MULTIPLES[0])

    @abc.abstractmethod
    def get_random_fields(self, key: PRNGKeyArray) -> dict[str, Any]:
        """The constructor's argument for its random numbers."""

    @abc.abstractmethod
    def list_leaves(self, module: Any) -> list[Leaf]:
        """The arrays of `module`, except random keys."""

    @abc.abstractmethod
    def run_module(
        self,
        module: Any,
        values: Sequence[Array],
        tokens: Int[Array, "batch time"],
        is_training: bool,
        key: PRNGKeyArray,
    ) -> Any:
        """Call `module` in the given mode, with `values` in place of those of `list_leaves`."""

    def create_variables(self, key: PRNGKeyArray) -> dict[str, Any]:
        return {leaf.name: leaf.value for leaf in self.list_leaves(self._build_module(key))}

    def build_scoring_module(self) -> Any:
        modules = []
        jax.eval_shape(lambda: modules.append(self._build_module(base.create_fixed_key())))
        return modules[0]

    def apply(
        self, params: Params, tokens: Int[Array, "batch time"], dtype: Any, dropout: Dropout | None
    ) -> Any:
        rate, key = dropout or (None, base.create_fixed_key())
        constructor_key, call_key = jax.random.split(key)
        constructor_key = constructor_key if self.has_stateful_generators else base.create_fixed_key()
        module = self._build_module(constructor_key, dropout is not None, dtype, rate)
        # By order and not by name, since a dropout layer may shift the indices in a list of layers.
        leaves = self.list_leaves(module)
        if [leaf.value.shape for leaf in leaves] != [spec.shape for spec in self.variable_specs.values()]:
            raise UserError(
                f"The variables of the model {self.name} depend on its mode, dtype or dropout_rate. "
                "Create the same variables for every value of those."
            )
        values = [
            self.decode_variable(params, name).astype(jax.dtypes.canonicalize_dtype(leaf.value.dtype))
            for name, leaf in zip(self.variable_specs, leaves, strict=True)
        ]
        return self.run_module(module, values, tokens, dropout is not None, call_key)

    def get_call_arguments(self, is_training: bool, key: PRNGKeyArray) -> dict[str, Any]:
        """The mode flags and the random argument, of those that `__call__` has."""
        names = inspect.signature(self.module_class.__call__).parameters
        arguments = _get_mode_flags(is_training) | self.get_random_fields(key)
        return {name: value for name, value in arguments.items() if name in names}

    def _build_module(
        self, key: PRNGKeyArray, is_training: bool = False, dtype: Any = jnp.float32, dropout_rate: Any = None
    ) -> Any:
        fields = _get_mode_flags(is_training) | self.get_random_fields(key)
        context = jax.ensure_compile_time_eval if self._needs_concrete_values else contextlib.nullcontext
        with base.seed_global_generators(), context():
            return self.construct_module(**fields, dtype=dtype, dropout_rate=dropout_rate or 0.0)

    def _trace_variables(self) -> None:
        self.variable_specs = {}
        for leaf in self.list_leaves(self.build_scoring_module()):
            dtype = jax.dtypes.canonicalize_dtype(leaf.value.dtype)
            spec = VariableSpec(
                leaf.value.shape, dtype, leaf.is_trainable, is_output_axis_first=self.is_output_axis_first
            )
            self.variable_specs[leaf.name] = self.check_variable(leaf.name, spec, "Make it a constant.")

    def _trace_forward_pass(self, seq_len: int) -> None:
        """A module may accept a width in its constructor, and reject it only here."""
        params = {
            name: jax.ShapeDtypeStruct(spec.stored_shape, jnp.float32)
            for name, spec in self.variable_specs.items()
        }
        tokens = jax.ShapeDtypeStruct((2, seq_len), jnp.int32)
        jax.eval_shape(functools.partial(self.apply, dtype=jnp.float32, dropout=None), params, tokens)


def is_variable(leaf: Any) -> bool:
    """Whether `leaf` is an array other than a random key."""
    is_array = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    return is_array and not isinstance(leaf, type) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _get_mode_flags(is_training: bool) -> dict[str, Any]:
    return {name: value == is_training for name, value in _MODE_FLAGS.items()}
