"""Resolving a model's name, reference or class to a `ModelSpec`."""

import importlib
import sys
from dataclasses import dataclass
from typing import Any

from ltd_jax import user_code
from ltd_jax.errors import UserError, make_unknown_name_error
from ltd_jax.models import MODELS
from ltd_jax.models.adapters.base import Adapter

# The module that defines each framework's `Module`, and the module and the name of its adapter.
_ADAPTERS = {
    "flax.linen": ("linen", "LinenAdapter"),
    "flax.nnx": ("nnx", "NnxAdapter"),
    "equinox": ("equinox", "EquinoxAdapter"),
    "torch.nn": ("pytorch", "TorchAdapter"),
}


@dataclass(frozen=True)
class ModelSpec:
    """A named module class, before any size is chosen."""

    name: str
    module_class: Any
    # None for a built-in model. Each load of user code has its own, so no cached program survives an edit.
    import_scope: user_code.ImportScope | None = None

    @property
    def is_built_in(self) -> bool:
        return self.import_scope is None

    @property
    def adapter_class(self) -> type[Adapter]:
        """Raises UserError if no adapter takes `module_class`."""
        for framework_name, (module_name, class_name) in _ADAPTERS.items():
            # A framework that the model has not imported is not the model's, and may not be installed.
            base_class = getattr(sys.modules.get(framework_name), "Module", ())
            if isinstance(self.module_class, type) and issubclass(self.module_class, base_class):
                return getattr(importlib.import_module(f"ltd_jax.models.adapters.{module_name}"), class_name)
        raise UserError(
            f"The model {self.name} cannot be trained: it is not a subclass of flax.linen.Module, "
            "flax.nnx.Module, equinox.Module or torch.nn.Module. Give such a class, and not an instance. "
            "To test any other model, train it yourself and run `ltd-jax diagnose --model=FILE.py:FUNCTION` "
            "on a function from prompts to completions, or `ltd-jax diagnose --model=hf:NAME` on a Hugging "
            "Face model. Or export strings with `ltd-jax data`, and pass its completions to `ltd-jax score`."
        )

    @property
    def field_names(self) -> set[str]:
        """The arguments of the constructor."""
        return self.adapter_class.get_field_names(self.module_class)

    @property
    def option_names(self) -> set[str]:
        """The fields that `model.options` can set."""
        return self.field_names - {*self.adapter_class.required_fields, *self.adapter_class.reserved_fields}

    @property
    def supports_dtype(self) -> bool:
        """If not, the model always computes in float32."""
        return self.adapter_class.supports_dtype(self.module_class)

    @property
    def is_traceable(self) -> bool:
        """See `Adapter.is_traceable`."""
        return self.adapter_class.is_traceable


def load_model_spec(model: Any) -> ModelSpec:
    """Resolve `model`: a built-in name, `file.py:Class`, `package.module:Class`, or a module class.

    Raises:
        UserError: The name is unknown, the import fails, or the class does not follow the model protocol.
    """
    if isinstance(model, str) and ":" not in model:
        if model.lower() not in MODELS:
            raise make_unknown_name_error("model", model, MODELS, "Name your own as file.py:Class.")
        return ModelSpec(model.lower(), MODELS[model.lower()])
    if isinstance(model, str) and model.startswith("hf:"):
        raise UserError(
            f"The pretrained model {model} cannot be trained. Run `ltd-jax diagnose --model={model}`, or "
            "train its architecture through a torch.nn.Module that builds it from a config."
        )
    spec = ModelSpec(*user_code.load_definition(model, "model", reserved_names=MODELS))
    required_fields = spec.adapter_class.required_fields
    if missing_fields := sorted(set(required_fields) - spec.field_names):
        raise UserError(
            f"The model {spec.name} lacks the field {missing_fields[0]}. It is built as "
            f"{spec.name}({', '.join(f'{name}=...' for name in required_fields)}), so add that field to its "
            "class or that argument to its __init__."
        )
    return spec
