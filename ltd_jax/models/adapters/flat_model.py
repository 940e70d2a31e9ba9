"""`FlatModel`: a model of a given size whose variables are one float32 vector.

With flat parameters, the optimizer is one fused update and a checkpoint is a few arrays.
"""

import functools
import math
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ltd_jax import user_code
from ltd_jax.config.schema import ModelSettings
from ltd_jax.errors import UserError
from ltd_jax.models.adapters.base import Adapter, Dropout, Params, create_run_keys
from ltd_jax.models.adapters.variables import VariableSpec
from ltd_jax.models.base import StateSize
from ltd_jax.models.registry import ModelSpec

__all__ = ["FlatModel", "FlatParams", "Params", "create_run_keys"]

FlatParams = Float[np.ndarray, " flat_size"]

# These act as vectors, although attention layers and multi-axis norms give them several axes.
_NEVER_DECAYED_NAMES = ("bias", "scale")


@dataclass(frozen=True)
class FlatModel:
    """The model `spec` with the size `settings`. It is hashable, and holds no parameters.

    The first use of any member traces the module, and raises UserError if it cannot be built.
    """

    spec: ModelSpec
    settings: ModelSettings

    @property
    def adapter(self) -> Adapter:
        return _trace_layout(self).adapter

    @property
    def variable_specs(self) -> dict[str, VariableSpec]:
        """By name, in the flat vector's order."""
        return _trace_layout(self).variable_specs

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The `stored_shape` of each of `variable_specs`."""
        return _trace_layout(self).shapes

    @property
    def flat_size(self) -> int:
        """The length of the flat vector, which includes constants."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def param_count(self) -> int:
        """The number of trainable real values."""
        return sum(math.prod(spec.stored_shape) for spec in self.variable_specs.values() if spec.is_trainable)

    @property
    def matrix_names(self) -> list[str]:
        """The parameters that get weight decay and preconditioning: matrices, except those in `no_decay`."""
        no_decay = getattr(self.spec.module_class, "no_decay", ())
        exempt_names = {*_NEVER_DECAYED_NAMES, *([no_decay] if isinstance(no_decay, str) else no_decay)}
        return [
            name
            for name, spec in self.variable_specs.items()
            if spec.is_matrix
            and not (spec.is_decay_exempt or exempt_names & {name, re.split("[/.]", name)[-1]})
        ]

    def get_state_size(self) -> StateSize | None:
        """The size that the module declares, or None. Raises UserError if it is invalid."""
        description = f"get_state_size of the model {self.spec.name}"
        with user_code.wrap_user_errors(description, self.spec.import_scope):
            has_method = hasattr(self.spec.module_class, "get_state_size")
            sizes = self.adapter.build_scoring_module().get_state_size() if has_method else None
        match sizes:
            case None:
                return None
            case (Integral() as fixed, Integral() as per_token) if min(int(fixed), int(per_token)) >= 0:
                return int(fixed), int(per_token)
        raise UserError(
            f"{description} returned {sizes!r:.80}. Return two non-negative integers: (fixed, per_token)."
        )

    def get_weight_decay_mask(self) -> Bool[Array, " flat_size"]:
        """True for the elements of the flat vector that belong to `matrix_names`."""
        matrix_names = set(self.matrix_names)
        return jnp.concatenate(
            [jnp.full(math.prod(shape), name in matrix_names) for name, shape in self.shapes.items()]
        )

    def init_flat_params(self, seed: int) -> FlatParams:
        """The initial parameters of the run with `seed`, in host memory."""
        return self.flatten_params(self.adapter.init_params(seed))

    def unflatten_params(self, flat_params: Float[Array, " flat_size"] | FlatParams) -> Params:
        """Split `flat_params` by variable. For a NumPy array, the results are views."""
        params, offset = {}, 0
        for name, shape in self.shapes.items():
            size = math.prod(shape)
            params[name] = flat_params[offset : offset + size].reshape(shape)
            offset += size
        return params

    def flatten_params(self, params: Params) -> Any:
        """The inverse of `unflatten_params`: a NumPy array if all `params` are, and otherwise a JAX array."""
        vectors = [params[name].ravel().astype(np.float32, copy=False) for name in self.shapes]
        is_on_host = all(isinstance(vector, np.ndarray) for vector in vectors)
        return np.concatenate(vectors) if is_on_host else jnp.concatenate(vectors)

    def decode_params(self, flat_params: FlatParams) -> dict[str, np.ndarray]:
        """Convert `flat_params` to the arrays of `weights.npz`, which have the module's own shapes."""
        params = self.unflatten_params(flat_params)
        return {name: spec.decode(params[name]) for name, spec in self.variable_specs.items()}

    def encode_params(self, arrays: dict[str, np.ndarray]) -> FlatParams | None:
        """The inverse of `decode_params`, or None if `arrays` have other names, shapes or dtypes."""
        specs = self.variable_specs
        expected = {name: (spec.shape, spec.file_dtype) for name, spec in specs.items()}
        if {name: (array.shape, array.dtype) for name, array in arrays.items()} != expected:
            return None
        return self.flatten_params({name: spec.encode(arrays[name]) for name, spec in specs.items()})

    def compute_logits(
        self,
        params: Params,
        tokens: Int[ArrayLike, "batch time"],
        dtype: Any = jnp.float32,
        dropout: Dropout | None = None,
    ) -> Float[Array, "batch time vocab"]:
        """Run the forward pass, and return float32 logits.

        Args:
            params: From `unflatten_params`.
            tokens: The inputs. They are padded if a user's model rejects their length.
            dtype: The compute precision, for a module that supports it.
            dropout: The rate and the key of a training step, or None for scoring mode.

        Raises:
            UserError: The module raises, or does not return real logits of the right shape.
        """
        return self.adapter.compute_logits(params, jnp.asarray(tokens, jnp.int32), dtype, dropout)


@dataclass(frozen=True)
class _VariableLayout:
    adapter: Adapter
    variable_specs: dict[str, VariableSpec]
    shapes: dict[str, tuple[int, ...]]


@functools.lru_cache(maxsize=1024)
def _trace_layout(model: FlatModel) -> _VariableLayout:
    spec = model.spec
    with user_code.wrap_user_errors(f"Building the model {spec.name}", spec.import_scope):
        adapter = spec.adapter_class(spec.name, spec.module_class, model.settings, spec.import_scope)
    variable_specs = dict(sorted(adapter.variable_specs.items()))  # Checkpoints depend on this order.
    shapes = {name: variable_spec.stored_shape for name, variable_spec in variable_specs.items()}
    adapter.check_flat_size(sum(map(math.prod, shapes.values())))
    return _VariableLayout(adapter, variable_specs, shapes)
