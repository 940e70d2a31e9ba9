"""`Adapter`: what a framework provides to `FlatModel`, and the logic that the frameworks share."""

import abc
import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ltd_jax import limits, user_code
from ltd_jax.config.schema import ModelSettings
from ltd_jax.errors import UserError
from ltd_jax.models.adapters.variables import VariableSpec
from ltd_jax.models.losses import compute_token_losses
from ltd_jax.tasks.vocabulary import PAD, VOCAB_SIZE

# Float32 arrays of each `VariableSpec.stored_shape`, by their path in the module, such as "layer_0/kernel".
Params = dict[str, Any]
# The dropout rate (None if there is no dropout) and the key of a training step.
Dropout = tuple[Float[Array, ""] | float | None, PRNGKeyArray]

SIZE_FIELDS = ("vocab_size", "width", "layers")
# Fields and `__call__` arguments that select the mode, and their values in training.
MODE_FLAGS = {"train": True, "training": True, "is_train": True, "is_training": True, "deterministic": False}
# The input of a chunked module is padded to a multiple of the first of these that it accepts.
SEQ_LEN_MULTIPLES = (8, 16, 32, 64, 120, 128, 256)


class FixedLengthError(ValueError):
    """A module accepts a single sequence length, so padding is no remedy."""


class Adapter(abc.ABC):
    """A module class of one size. A subclass's constructor inspects it, and raises if it cannot be used.

    Args:
        name: The model's name, for error messages.
        module_class: The class.
        settings: Its width, layer count and options.
        import_scope: The scope of the user's code, or None for a built-in model.

    Attributes:
        variable_specs: The module's parameters and stored constants, by name.
        has_static_dropout: Whether the dropout rate must be a Python float: never traced.
        has_scoring_noise: Whether the module draws random numbers in scoring mode.
        hides_half_precision: Whether the module computes in half precision outside the compiled program.
    """

    required_fields: ClassVar[tuple[str, ...]] = SIZE_FIELDS
    # The adapter or the framework sets these as well, so `model.options` cannot.
    reserved_fields: ClassVar[tuple[str, ...]] = ("dtype", "dropout_rate")
    # Whether JAX compiles the module. If not, vmap, microbatches and sharding only add calls.
    is_traceable: ClassVar[bool] = True
    package_name: ClassVar[str] = "flax"  # A run records its version.

    variable_specs: dict[str, VariableSpec]
    has_scoring_noise = False
    hides_half_precision = False

    def __init__(
        self,
        name: str,
        module_class: Any,
        settings: ModelSettings,
        import_scope: user_code.ImportScope | None,
    ) -> None:
        self.name, self.module_class = name, module_class
        self.settings, self.import_scope = settings, import_scope
        self.has_static_dropout = "dropout_rate" in self.get_field_names(module_class)

    @classmethod
    def get_field_names(cls, module_class: Any) -> set[str]:
        """The constructor's keyword arguments, including those that it passes on in `**kwargs`."""
        return set(_get_constructor_parameters(module_class))

    @classmethod
    def supports_dtype(cls, module_class: Any) -> bool:
        """Whether the precision can be chosen. A complex default is the dtype of a state, so is kept."""
        parameter = _get_constructor_parameters(module_class).get("dtype")
        return parameter is not None and "complex" not in str(parameter.default)

    @abc.abstractmethod
    def init_params(self, seed: int) -> Params:
        """The initial variables of the run with `seed`, in host memory."""

    @abc.abstractmethod
    def build_scoring_module(self) -> Any:
        """An instance of the module, for its attributes. Its variables have no meaningful values."""

    @abc.abstractmethod
    def apply(
        self, params: Params, tokens: Int[Array, "batch time"], dtype: Any, dropout: Dropout | None
    ) -> Any:
        """The module's output, in training mode if `dropout` is given and else in scoring mode."""

    def compute_logits(
        self, params: Params, tokens: Int[Array, "batch time"], dtype: Any, dropout: Dropout | None
    ) -> Float[Array, "batch time vocab"]:
        """See `FlatModel.compute_logits`."""
        logits, padded_shape = self.call_with_padding(
            lambda inputs: (self.apply(params, inputs, dtype, dropout), inputs.shape), tokens
        )
        self.check_logits(logits, padded_shape, lambda: jnp.issubdtype(logits.dtype, jnp.floating))
        return logits[:, : tokens.shape[1]].astype(jnp.float32)

    def compute_loss(
        self,
        params: Params,
        tokens: Int[Array, "batch seq_len"],
        loss_mask: Bool[Array, "batch seq_len-1"],
        dtype: Any,
        dropout: Dropout,
    ) -> Float[Array, ""]:
        """The summed cross-entropy of the next tokens that `loss_mask` selects. It is differentiable."""
        logits = self.compute_logits(params, tokens[:, :-1].astype(jnp.int32), dtype, dropout)
        return jnp.where(loss_mask, compute_token_losses(logits, tokens[:, 1:]), 0).sum()

    def estimate_external_bytes(self, batch_size: int, seq_len: int) -> int:
        """The memory that a training step needs outside the compiled program."""
        return 0

    def call_with_padding[Result](
        self, function: Callable[[Array], Result], tokens: Int[Array, "batch time"]
    ) -> Result:
        """Call `function` on `tokens`, padded if a user's module rejects their length."""
        seq_len = tokens.shape[1]

        def call_padded(padded_seq_len: int) -> Result:
            padding = ((0, 0), (0, padded_seq_len - seq_len))
            return function(jnp.pad(tokens, padding, constant_values=PAD) if padding[1][1] else tokens)

        with user_code.wrap_user_errors(f"The model {self.name}, on {seq_len} tokens,", self.import_scope):
            return try_seq_lens(call_padded, seq_len) if self.import_scope else function(tokens)

    def check_logits(self, logits: Any, tokens_shape: tuple[int, ...], is_real: Callable[[], bool]) -> None:
        """Raise UserError unless `logits`, an array of any framework, suits tokens of `tokens_shape`."""
        shape = tuple(logits.shape) if hasattr(logits, "shape") else type(logits).__name__
        if shape != (*tokens_shape, VOCAB_SIZE):
            raise UserError(
                f"The model {self.name} returned {shape} for tokens of shape {tokens_shape}. "
                "It must return logits of shape [batch, time, vocab_size]."
            )
        if not is_real():
            raise UserError(
                f"The model {self.name} returned {logits.dtype} values. It must return real logits."
            )

    def check_flat_size(self, flat_size: int) -> None:
        """Raise UserError if `flat_size` exceeds the limit of the parameter count."""
        description = f"The parameter count of {self.name}"
        limits.check_limit(
            description, flat_size, limits.MAX_PARAM_COUNT, "Lower model.width or model.layers."
        )

    def construct_module(self, **optional_fields: Any) -> Any:
        """Call the constructor with the sizes, the options, and those `optional_fields` that it has."""
        field_names = self.get_field_names(self.module_class)
        if not self.supports_dtype(self.module_class):
            field_names -= {"dtype"}
        kwargs = {name: value for name, value in optional_fields.items() if name in field_names}
        sizes = {"vocab_size": VOCAB_SIZE, "width": self.settings.width, "layers": self.settings.layers}
        return self.module_class(**sizes | kwargs | dict(self.settings.options))

    def wrap_build_errors(self) -> contextlib.AbstractContextManager[None]:
        return user_code.wrap_user_errors(f"Building the model {self.name}", self.import_scope)

    def make_mutable_state_error(self, cause: str) -> UserError:
        return UserError(
            f"The model {self.name} has unsupported mutable state: {cause} "
            "Use LayerNorm for BatchNorm, and keep a recurrent state inside the forward pass."
        )


def create_run_keys(seed: int | Int[Array, ""]) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """A run's keys for initialization and for dropout."""
    # Threefry, because the other generators give different values under vmap.
    init_key, dropout_key = jax.random.split(jax.random.key(seed, impl="threefry2x32"))
    return init_key, dropout_key


def create_fixed_key() -> PRNGKeyArray:
    return jax.random.key(0, impl="threefry2x32")


def try_seq_lens[Result](function: Callable[[int], Result], seq_len: int) -> Result:
    """Call `function` on `seq_len`, and while it raises, on rounded-up lengths. Raises the first error."""
    errors = []
    rounded_seq_lens = [seq_len + -seq_len % multiple for multiple in SEQ_LEN_MULTIPLES]
    for padded_seq_len in dict.fromkeys([seq_len, *rounded_seq_lens]):
        try:
            return function(padded_seq_len)
        except (FixedLengthError, UserError):
            raise
        except Exception as error:
            errors.append(error)
    raise errors[0]


def get_path_names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The dictionary keys, attribute names and sequence indices of a pytree `path`, as strings."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


@contextlib.contextmanager
def seed_global_generators(seed: int = 0) -> Iterator[None]:
    """Make an initializer that draws from `np.random` or `random` give the same values in every process."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _get_constructor_parameters(module_class: Any) -> dict[str, inspect.Parameter]:
    named_parameters: dict[str, inspect.Parameter] = {}
    for owner in module_class.__mro__[:-1]:
        if "__init__" in vars(owner):
            parameters = list(inspect.signature(owner.__init__).parameters.values())[1:]
            for parameter in parameters:
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    named_parameters.setdefault(parameter.name, parameter)
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
    return named_parameters
