"""Every setting's key, type, range and default, each declared once.

A field's alias is its config key, which workdirs store, so it never changes. The field's name is free to.
Ranges apply to user input only (`parsing`): a stored run opens even if a later release narrows one.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field
from pydantic.fields import FieldInfo

from ltd_jax import limits
from ltd_jax.config import validators
from ltd_jax.config.validators import require_choice, require_integer

REGIONS = ("in", "gap", "length", "both")
OPTION_PREFIX = "model.options."
# Where a config leaves one of these as None, it comes from the tuned settings, or else from its default.
TUNABLE_KEYS = (
    *("model.width", "model.layers", "train.learning_rate", "train.weight_decay", "train.dropout"),
    *("train.optimizer", "train.curriculum_fraction"),
)
# These change only the test set, so a trained run is scored again, and not retrained, when they change.
TEST_KEYS = ("data.test_size", "data.test_gap", "data.test_length")
_MAX_SEED = 2**32 - 1

Gap = Annotated[int, require_integer(0, limits.MAX_GAP)]
Length = Annotated[int, require_integer(1, limits.MAX_LENGTH)]
ExampleCount = Annotated[int, require_integer(1, limits.MAX_EXAMPLE_COUNT)]
Width = Annotated[int, require_integer(1, limits.MAX_WIDTH)]
LayerCount = Annotated[int, require_integer(1, limits.MAX_LAYERS)]
ParamCount = Annotated[int, require_integer(1, limits.MAX_PARAM_COUNT)]
StepCount = Annotated[int, require_integer(1, limits.MAX_STEPS)]
RunCount = Annotated[int, require_integer(1, limits.MAX_RUN_COUNT)]
Positive = Annotated[float, validators.POSITIVE]
Fraction = Annotated[float, validators.FRACTION]
Interval = Annotated[tuple[Positive, ...], validators.INTERVAL]
OptimizerName = Annotated[str, require_choice("adamw", "soap", "muon")]


@dataclass(frozen=True)
class Settings:
    """Conversion between a class's aliased fields and a flat dict by config key."""

    @classmethod
    @functools.cache
    def get_field_names(cls) -> dict[str, str]:
        """The name of the field behind each config key."""
        fields: Any = dataclasses.fields(cls)
        aliases = {FieldInfo.from_annotation(field.type).alias: field.name for field in fields}
        return {key: name for key, name in aliases.items() if key}

    def to_flat_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in self.get_field_names().items()}

    @classmethod
    def from_flat_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_flat_dict`. Other keys are ignored; an absent or None one takes its default."""
        names = cls.get_field_names()
        return cls(**{name: values[key] for key, name in names.items() if values.get(key) is not None})


@dataclass(frozen=True)
class DataSettings(Settings):
    """What determines a task's examples. The defaults are the paper's."""

    seed: Annotated[int, require_integer(0, _MAX_SEED), Field(alias="data.seed")] = 0
    train_size: Annotated[ExampleCount, Field(alias="data.train_size")] = 150_000
    validation_size: Annotated[ExampleCount, Field(alias="data.validation_size")] = 10_000
    test_size: Annotated[
        int, require_integer(len(REGIONS), limits.MAX_EXAMPLE_COUNT), Field(alias="data.test_size")
    ] = 10_000
    alphabet_size: Annotated[int, require_integer(2, 52), Field(alias="data.alphabet_size")] = 52
    min_padding: Annotated[Gap, Field(alias="data.min_padding")] = 0
    max_padding: Annotated[Gap, Field(alias="data.max_padding")] = 16
    min_gap: Annotated[Gap, Field(alias="data.min_gap")] = 0
    max_gap: Annotated[Gap, Field(alias="data.max_gap")] = 16
    min_length: Annotated[Length, Field(alias="data.min_length")] = 1
    max_length: Annotated[Length, Field(alias="data.max_length")] = 24
    test_gap: Annotated[Gap, Field(alias="data.test_gap")] = 32
    test_length: Annotated[Length, Field(alias="data.test_length")] = 32

    def has_same_test_set(self, other: "DataSettings") -> bool:
        return all(self.to_flat_dict()[key] == other.to_flat_dict()[key] for key in TEST_KEYS)

    def to_dict(self) -> dict[str, int]:
        """The form that an export stores: the config keys without their section."""
        return {key.removeprefix("data."): value for key, value in self.to_flat_dict().items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Raises KeyError for an unknown key."""
        return cls(**{cls.get_field_names()[f"data.{key}"]: value for key, value in stored.items()})


@dataclass(frozen=True)
class ModelSettings(Settings):
    width: Annotated[Width, Field(alias="model.width")] = 128
    layers: Annotated[LayerCount, Field(alias="model.layers")] = 2
    # Sorted (name, value) pairs, so that the settings are hashable. `RunSettings` gives each a key.
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class TrainSettings(Settings):
    steps: Annotated[StepCount, Field(alias="train.steps")] = 20_000
    batch_size: Annotated[int, require_integer(1, limits.MAX_BATCH_SIZE), Field(alias="train.batch_size")] = (
        128
    )
    learning_rate: Annotated[Positive, Field(alias="train.learning_rate")] = 2e-3
    weight_decay: Annotated[float, validators.NON_NEGATIVE, Field(alias="train.weight_decay")] = 0.01
    dropout: Annotated[Fraction, Field(alias="train.dropout")] = 0.0
    warmup_fraction: Annotated[Fraction, Field(alias="train.warmup_share")] = 0.05
    clip_norm: Annotated[Positive, Field(alias="train.clip_norm")] = 1.0
    loss: Annotated[str, require_choice("string", "completion"), Field(alias="train.loss")] = "string"
    validations: Annotated[int, require_integer(1, 10_000), Field(alias="train.validations")] = 20
    buckets: Annotated[int, require_integer(1, limits.MAX_BUCKETS), Field(alias="train.buckets")] = 4
    precision: Annotated[
        str, require_choice("auto", "float32", "bfloat16"), Field(alias="train.precision")
    ] = "auto"
    # A run stored without one of these keys was trained with its default.
    optimizer: Annotated[OptimizerName, Field(alias="train.optimizer")] = "adamw"
    curriculum_fraction: Annotated[Fraction, Field(alias="train.curriculum_fraction")] = 0.0
    early_stopping: Annotated[bool, validators.BOOLEAN, Field(alias="train.early_stopping")] = False

    @property
    def curriculum_steps(self) -> int:
        return round(self.curriculum_fraction * self.steps)

    @property
    def validation_steps(self) -> list[int]:
        validation_count = min(self.validations, self.steps)
        return [self.steps * (index + 1) // validation_count for index in range(validation_count)]


@dataclass(frozen=True)
class RunSettings(Settings):
    """All that determines one run's result, besides its task and its model's code."""

    # A study adds up to MAX_RUN_COUNT to its first seed.
    seed: Annotated[int, require_integer(0, _MAX_SEED - limits.MAX_RUN_COUNT), Field(alias="seed")] = 0
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()

    def to_flat_dict(self) -> dict[str, Any]:
        values = super().to_flat_dict()
        for section in (self.data, self.model, self.train):
            values |= section.to_flat_dict()
        return values | {OPTION_PREFIX + name: value for name, value in self.model.options}

    @classmethod
    def from_flat_dict(cls, values: Mapping[str, Any]) -> Self:
        options = [
            (key.removeprefix(OPTION_PREFIX), _convert_lists_to_tuples(value))
            for key, value in values.items()
            if key.startswith(OPTION_PREFIX)
        ]
        return cls(
            seed=values.get("seed", 0),
            data=DataSettings.from_flat_dict(values),
            model=dataclasses.replace(ModelSettings.from_flat_dict(values), options=tuple(sorted(options))),
            train=TrainSettings.from_flat_dict(values),
        )


@dataclass(frozen=True)
class StudySettings(Settings):
    """Which runs a study has. Tasks and models are names with commas, objects, or lists of either."""

    tasks: Annotated[Any, Field(alias="task")] = "base"
    seed_count: Annotated[RunCount, Field(alias="seeds")] = 1
    tuned: Annotated[Any, Field(alias="tuned")] = "paper"
    models: Annotated[Any, Field(alias="model.name")] = (
        "lstm,lstm_attention,transformer,transformer_nope,mamba"
    )
    param_count: Annotated[ParamCount | None, Field(alias="model.parameters")] = None


@dataclass(frozen=True)
class ExecutionSettings(Settings):
    """How a study is executed. None of these is part of a run's identity."""

    checkpoint_every: Annotated[StepCount | None, Field(alias="train.checkpoint_every")] = None
    minutes: Annotated[Positive | None, Field(alias="train.minutes")] = None
    group_size: Annotated[RunCount | None, Field(alias="train.group_size")] = None
    tfds_dir: Annotated[Any, Field(alias="data.tfds_dir")] = None


@dataclass(frozen=True)
class SearchSettings(Settings):
    trials: Annotated[RunCount | None, Field(alias="search.trials")] = None  # Per model and task.
    minutes: Annotated[Positive | None, Field(alias="search.minutes")] = None
    round_size: Annotated[int, require_integer(1, 256), Field(alias="search.round_size")] = 4
    widths: Annotated[tuple[Width, ...], Field(alias="search.widths")] = (64, 128, 256, 512)
    layers: Annotated[tuple[LayerCount, ...], Field(alias="search.layers")] = (1, 2, 3, 4, 6)
    learning_rates: Annotated[Interval, Field(alias="search.learning_rates")] = (3e-4, 2e-2)
    weight_decays: Annotated[Interval, Field(alias="search.weight_decays")] = (1e-3, 0.3)
    dropouts: Annotated[tuple[Fraction, ...], Field(alias="search.dropouts")] = (0.0, 0.05, 0.1, 0.2)
    optimizers: Annotated[tuple[OptimizerName, ...], Field(alias="search.optimizers")] = ("adamw",)
    curriculum_fractions: Annotated[tuple[Fraction, ...], Field(alias="search.curriculum_fractions")] = (0.0,)

    @property
    def is_enabled(self) -> bool:
        """A config is a search if it has a budget, in trials or in minutes."""
        return bool(self.trials or self.minutes)


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
