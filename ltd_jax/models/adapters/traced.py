"""`TracedAdapter`: the base of the adapters whose modules JAX compiles."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from ltd_jax.errors import UserError
from ltd_jax.models.adapters.base import Adapter, Params, create_run_keys
from ltd_jax.models.adapters.variables import VariableSpec


class TracedAdapter(Adapter):
    @abc.abstractmethod
    def create_variables(self, key: PRNGKeyArray) -> dict[str, Any]:
        """The initial value of each of `variable_specs`, in the module's own shape and dtype."""

    def init_params(self, seed: int) -> Params:
        return jax.device_get(self._initializer(np.uint32(seed)))

    def decode_variable(self, params: Params, name: str) -> Array:
        """The variable `name` in the module's own shape and dtype. A constant has no gradient."""
        spec = self.variable_specs[name]
        stored = params[name] if spec.is_trainable else jax.lax.stop_gradient(params[name])
        return spec.decode(stored).astype(spec.dtype)

    def check_variable(self, name: str, spec: VariableSpec, integer_hint: str) -> VariableSpec:
        """Return `spec`, or raise a UserError that ends with `integer_hint` if its dtype is unsupported."""
        is_numeric = jnp.issubdtype(spec.dtype, jnp.number) or spec.dtype == bool
        if not (jnp.issubdtype(spec.dtype, jnp.inexact) if spec.is_trainable else is_numeric):
            raise UserError(
                f"The variable {name} of the model {self.name} has the type {spec.dtype}. "
                f"A parameter must be real or complex. {integer_hint}"
            )
        return spec

    @functools.cached_property
    def _initializer(self) -> Callable[[np.uint32], Params]:
        def initialize_params(seed: Int[Array, ""]) -> Params:
            with self.wrap_build_errors():
                variables = self.create_variables(create_run_keys(seed)[0])
            return {
                name: spec.encode(jnp.asarray(variables[name])) for name, spec in self.variable_specs.items()
            }

        return jax.jit(initialize_params)
