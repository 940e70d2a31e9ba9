"""The Linen adapter. Abstract evaluation finds which arguments, RNGs and collections a module needs."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Int, PRNGKeyArray

from ltd_jax.errors import UserError
from ltd_jax.models.adapters import base
from ltd_jax.models.adapters.base import MODE_FLAGS, SEQ_LEN_MULTIPLES, Dropout, Params
from ltd_jax.models.adapters.traced import TracedAdapter
from ltd_jax.models.adapters.variables import VariableSpec, find_stack_axes

Variables = dict[str, Any]  # By collection, as Flax nests them.


class LinenAdapter(TracedAdapter):
    """The collection "params" is trained. A constant's name starts with its collection and a colon."""

    reserved_fields = (*TracedAdapter.reserved_fields, "parent", "name")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._convention = _infer_convention(self) if self.import_scope else _CallingConvention(self)
        self.has_static_dropout = self._convention.has_static_dropout
        self.has_scoring_noise = bool(self._convention.scoring_rngs)
        unstacked_shapes = _trace_unstacked_shapes(self._convention) if self.import_scope else {}
        self.variable_specs = {}

        def register_variable(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> str:
            collection, *keys = base.get_path_names(path)
            is_trainable = collection == "params"
            name = ("" if is_trainable else f"{collection}:") + "/".join(keys)
            stack_axes = find_stack_axes(leaf.shape, unstacked_shapes.get(tuple(keys), leaf.shape))
            spec = VariableSpec(leaf.shape, leaf.dtype, is_trainable, stack_axes if is_trainable else ())
            hint = 'Keep integers in self.variable("constants", ...).'
            self.variable_specs[name] = self.check_variable(name, spec, hint)
            return name

        # The module's variables, with each leaf replaced by its name.
        self._name_tree = jax.tree.map_with_path(register_variable, _trace_variables(self._convention))

    @classmethod
    def get_field_names(cls, module_class: Any) -> set[str]:
        return {field.name for field in dataclasses.fields(module_class)}

    def create_variables(self, key: PRNGKeyArray) -> dict[str, Any]:
        leaves = jax.tree.leaves(self._convention.init(key))
        return dict(zip(jax.tree.leaves(self._name_tree), leaves, strict=True))

    def build_scoring_module(self) -> Any:
        return self._convention.build_module(False, jnp.float32, None)

    def apply(
        self, params: Params, tokens: Int[Array, "batch time"], dtype: Any, dropout: Dropout | None
    ) -> Any:
        variables = jax.tree.map(functools.partial(self.decode_variable, params), self._name_tree)
        try:
            return self._convention.apply(variables, tokens, dtype, dropout)
        except flax.errors.ScopeParamShapeError as error:
            raise base.FixedLengthError(
                f"a parameter's shape depends on the input's shape, but sequences vary in length. Size it by "
                f"a field, such as max_length, and slice it. {str(error).partition(' (http')[0]}"
            ).with_traceback(error.__traceback__) from None


@dataclass(frozen=True)
class _CallingConvention:
    """How to call the module of `adapter`. The defaults suit the built-in models."""

    adapter: LinenAdapter
    init_seq_len: int = SEQ_LEN_MULTIPLES[0]
    has_static_dropout: bool = False  # `dropout_rate` must be a Python float: never traced, never None.
    has_keyword_flags: bool = False  # nn.vmap drops keyword arguments, and nn.remat traces them.
    constant_collections: tuple[str, ...] = ()
    training_rngs: tuple[str, ...] = ("dropout",)
    scoring_rngs: tuple[str, ...] = ()

    def init(self, key: PRNGKeyArray) -> Variables:
        """The parameters and the constant collections, without sharding metadata."""
        variables = self._init_all_collections(key)
        return {name: variables[name] for name in ("params", *self.constant_collections)}

    def apply(
        self,
        variables: Variables,
        tokens: Int[Array, "batch time"],
        dtype: Any = jnp.float32,
        dropout: Dropout | None = None,
    ) -> Any:
        """Call the module on `tokens`, in training mode if `dropout` is given and else in scoring mode."""
        rate, key = dropout or (None, None)
        rngs = {}
        if rng_names := self.training_rngs if dropout else self.scoring_rngs:
            key = base.create_fixed_key() if key is None else key
            rngs = {
                name: jax.random.fold_in(key, index) if index else key for index, name in enumerate(rng_names)
            }
        args, kwargs = self._get_flag_arguments(is_training=bool(dropout))
        module = self.build_module(bool(dropout), dtype, rate)
        return module.apply(variables, tokens, *args, rngs=rngs, **kwargs)

    def _init_all_collections(self, key: PRNGKeyArray) -> Variables:
        args, kwargs = self._get_flag_arguments(is_training=False)
        tokens = jnp.zeros((1, self.init_seq_len), jnp.int32)
        with base.seed_global_generators():
            variables = self.build_module(False, jnp.float32, None).init(key, tokens, *args, **kwargs)
        return nn.meta.unbox(variables)

    def build_module(self, is_training: bool, dtype: Any, dropout_rate: Any) -> Any:
        optional_fields: dict[str, Any] = {name: value == is_training for name, value in MODE_FLAGS.items()}
        if dropout_rate is None and self.has_static_dropout:
            dropout_rate = 0.0
        return self.adapter.construct_module(**optional_fields, dropout_rate=dropout_rate, dtype=dtype)

    def _get_flag_arguments(self, is_training: bool) -> tuple[list[bool], dict[str, bool]]:
        """The positional and the keyword arguments that select the mode of `__call__`."""
        names = list(inspect.signature(self.adapter.module_class.__call__).parameters)[
            2:
        ]  # After self and tokens.
        flags = {name: MODE_FLAGS[name] == is_training for name in names if name in MODE_FLAGS}
        if self.has_keyword_flags:
            return [], flags
        positional_names = list(itertools.takewhile(flags.__contains__, names))
        return [flags.pop(name) for name in positional_names], flags


def _has_dropout_rate_field(adapter: LinenAdapter) -> bool:
    return "dropout_rate" in adapter.get_field_names(adapter.module_class)


def _infer_convention(adapter: LinenAdapter) -> _CallingConvention:
    """Find the first calling convention with which the module can be initialized, trained and scored.

    Raises UserError if the module is unsupported; otherwise the module's own error.
    """
    has_positional_flags = bool(_CallingConvention(adapter)._get_flag_arguments(True)[0])
    static_dropout_choices = [False, True] if _has_dropout_rate_field(adapter) else [False]
    keyword_flag_choices = [False, True] if has_positional_flags else [False]
    conventions = list(itertools.product(static_dropout_choices, keyword_flag_choices))
    errors = []
    for seq_len, (has_static_dropout, has_keyword_flags) in itertools.product(SEQ_LEN_MULTIPLES, conventions):
        convention = _CallingConvention(adapter, seq_len, has_static_dropout, has_keyword_flags)
        try:
            return _infer_rngs_and_constants(convention)
        except UserError:
            raise
        except Exception as error:
            errors.append(error)
    # Report the error for a float rate and keyword flags, which is how plain Flax code would call it.
    raise errors[len(conventions) - 1]


def _infer_rngs_and_constants(convention: _CallingConvention) -> _CallingConvention:
    """Add the RNG names and constant collections that the module needs. Raises if the convention is wrong."""
    variables = jax.eval_shape(lambda: convention._init_all_collections(base.create_fixed_key()))
    if not jax.tree.leaves(variables.get("params")):
        raise UserError(
            f"The model {convention.adapter.name} has no parameters. "
            "Create them with self.param or Linen's layers."
        )
    tokens = jax.ShapeDtypeStruct((2, convention.init_seq_len), jnp.int32)

    def trace_apply(convention: _CallingConvention, is_training: bool, rate: float | None = None) -> None:
        def apply_module(variables: Variables, tokens: Array, traced_rate: Array | None) -> Any:
            dropout = rate if convention.has_static_dropout else traced_rate, base.create_fixed_key()
            return convention.apply(variables, tokens, dropout=dropout if is_training else None)

        collections = ("params", *convention.constant_collections)
        stored_variables = {collection: variables[collection] for collection in collections}
        jax.eval_shape(apply_module, stored_variables, tokens, rate and np.float32(rate))

    convention = dataclasses.replace(
        convention, constant_collections=tuple(sorted(set(variables) - {"params"}))
    )
    try:
        convention = _add_rngs(convention, "scoring_rngs", functools.partial(trace_apply, is_training=False))
        for rate in [None, 0.5] if _has_dropout_rate_field(convention.adapter) else [None]:
            convention = _add_rngs(
                convention, "training_rngs", functools.partial(trace_apply, is_training=True, rate=rate)
            )
    except flax.errors.ModifyScopeVariableError as error:
        raise convention.adapter.make_mutable_state_error(str(error).partition(" (http")[0]) from None
    # Drop the collections that the module writes with `sow` and never reads.
    for collection in convention.constant_collections:
        remaining = tuple(other for other in convention.constant_collections if other != collection)
        candidate = dataclasses.replace(convention, constant_collections=remaining)
        with contextlib.suppress(Exception):  # Any failure means that the module reads the collection.
            trace_apply(candidate, is_training=False)
            trace_apply(candidate, is_training=True)
            convention = candidate
    return convention


def _add_rngs(
    convention: _CallingConvention, field_name: str, trace_apply: Callable[[_CallingConvention], Any]
) -> _CallingConvention:
    """Extend the RNG names in `field_name` until `trace_apply` no longer raises for a missing one."""
    while True:
        try:
            trace_apply(convention)
        except flax.errors.InvalidRngError as error:
            names, match = getattr(convention, field_name), re.search(r'needs PRNG for "(.+?)"', str(error))
            if not match or match[1] in names:
                raise
            convention = dataclasses.replace(convention, **{field_name: (*names, match[1])})  # type: ignore[arg-type]
        else:
            return convention


def _trace_variables(convention: _CallingConvention) -> Variables:
    """The shapes and dtypes of `convention.init`'s result, without computing it."""
    return jax.eval_shape(lambda: convention.init(base.create_fixed_key()))


def _trace_unstacked_shapes(convention: _CallingConvention) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Each parameter's shape as its own module sees it: without the axes that nn.scan and nn.vmap add."""
    shapes: dict[tuple[str, ...], tuple[int, ...]] = {}

    def record_shapes(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.module.scope is not None:
            params = nn.meta.unbox(context.module.variables.get("params"))
            for path, leaf in jax.tree.leaves_with_path(params):
                # The innermost module returns first.
                shapes.setdefault((*context.module.path, *base.get_path_names(path)), np.shape(leaf))
        return result

    # A trace that nn.jit has cached would call no method. The metadata is part of its cache key.
    with nn.intercept_methods(record_shapes), set_xla_metadata(trace_id=uuid.uuid4().hex):
        _trace_variables(convention)
    return shapes
