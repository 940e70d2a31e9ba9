"""The schemas of a run's `config.json` and `summary.json`.

Each field's alias is its stored key, so a field can be renamed without changing the workdir format.
"""

from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, Field, InstanceOf, PlainSerializer

from ltd_jax.config.schema import RunSettings
from ltd_jax.version import VERSION
from ltd_jax.workdir.layout import FORMAT_VERSION
from ltd_jax.workdir.signature import Signature

# The `model_source` or `task_source` of user code. Format 1 stores a source hash instead.
USER_SOURCE = "user"

_METRIC_KEYS = ("step", "train_loss", "validation_accuracy", "validation_loss")
# `ltd-jax score` stores its config with the keys in this order. A backup compares configs byte for byte.
_OUTSIDE_KEY_ORDER = (
    *("format", "version", "task", "data_checksum", "model", "variant", "kind"),
    *("model_source", "task_source", "tuned", "settings", "model_signature"),
)


def _validate_metrics_row(row: dict[str, Any]) -> dict[str, Any]:
    for key in _METRIC_KEYS:
        if key not in row or not isinstance(row[key], int | float | None):
            raise ValueError(f"{key} must be a number or null")
    return row


_MetricsRow = Annotated[dict[str, Any], AfterValidator(_validate_metrics_row)]
_StoredSettings = Annotated[InstanceOf[RunSettings], PlainSerializer(lambda value: value.to_flat_dict())]
_StoredSignature = Annotated[InstanceOf[Signature], PlainSerializer(lambda value: value.to_json())]


class _StoredFile(pydantic.BaseModel):
    """Defaults apply only to the constructor: a stored file must have every key."""

    model_config = pydantic.ConfigDict(frozen=True, validate_by_name=True, protected_namespaces=())

    def to_json(self) -> dict[str, Any]:
        """The file's content, by stored key."""
        return self.model_dump(by_alias=True)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Validate a file's content. Call this inside `layout.wrap_schema_errors`."""
        values = {name: stored[str(field.alias)] for name, field in cls.model_fields.items()}
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            name, *subpath = first_error["loc"]
            path = ".".join(map(str, [cls.model_fields[str(name)].alias, *subpath]))
            raise ValueError(f"{path}: {first_error['msg']}") from None


class StoredConfig(_StoredFile):
    """A run's identity, which is written before it trains. `run_configs` reads and writes it."""

    format_version: Annotated[int, Field(alias="format")] = FORMAT_VERSION
    # The release whose defaults, configs and tuned files gave the settings.
    version: Annotated[str, Field(alias="version")] = VERSION
    # None in format 1, for outside predictions, and for a model that did not fit in memory.
    model_signature: Annotated[_StoredSignature | None, Field(alias="model_signature")] = None
    task: Annotated[str, Field(alias="task")]
    model: Annotated[str, Field(alias="model")]
    # Distinguishes the runs of one task, model and seed, such as "model.width=64" or "trial=3".
    variant: Annotated[str, Field(alias="variant")] = ""
    # "run", "trial" (of a search) or "outside" (external predictions, of which only the data settings apply).
    kind: Annotated[str, Field(alias="kind")] = "run"
    data_checksum: Annotated[str, Field(alias="data_checksum")]
    # Empty for a built-in model or task, otherwise `USER_SOURCE`.
    model_source: Annotated[str, Field(alias="model_source")] = ""
    task_source: Annotated[str, Field(alias="task_source")] = ""
    tuned: Annotated[bool, Field(alias="tuned")] = False
    settings: Annotated[_StoredSettings, Field(alias="settings")]

    def to_json(self) -> dict[str, Any]:
        content = super().to_json()
        return dict.fromkeys(_OUTSIDE_KEY_ORDER) | content if self.kind == "outside" else content


class RunSummary(_StoredFile):
    """How a run's training and evaluation went. `records` reads and writes it."""

    # "finished", "diverged", or for a trial "paused" or "out_of_memory".
    status: Annotated[str, Field(alias="status")] = "finished"
    param_count: Annotated[int | None, Field(alias="parameters")] = None
    token_count: Annotated[int | None, Field(alias="tokens")] = None
    # The device, the precision and the library versions.
    environment: Annotated[dict[str, str], Field(alias="environment")] = {}
    # One row per validation. The accuracy is in percent, and a non-finite value is None.
    metrics: Annotated[list[_MetricsRow], Field(alias="metrics")] = []
    # A sample of: region, prompt, completion, predicted (at least up to the first error), first_error.
    failures: Annotated[list[dict[str, Any]], Field(alias="failures")] = []
    # The accuracy of each trivial rule, in percent: rule name -> region (or "ood") -> accuracy.
    baselines: Annotated[dict[str, dict[str, float]], Field(alias="baselines")] = {}
