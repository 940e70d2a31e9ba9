"""One planned run: a task, a model and their resolved settings."""

from dataclasses import dataclass

from etils import epath

from ltd_jax.config.schema import ExecutionSettings, RunSettings
from ltd_jax.data.batches import get_bucket_seq_lens
from ltd_jax.evaluation import causality
from ltd_jax.models import signing
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import ModelSpec
from ltd_jax.runtime import devices
from ltd_jax.study import datasets
from ltd_jax.tasks.registry import Task
from ltd_jax.tasks.splits import Splits
from ltd_jax.training.train_step import StaticTrainConfig
from ltd_jax.version import VERSION
from ltd_jax.workdir import layout
from ltd_jax.workdir.resources import Resources
from ltd_jax.workdir.schema import USER_SOURCE, StoredConfig
from ltd_jax.workdir.signature import Signature


@dataclass(frozen=True)
class RunSpec:
    workdir: epath.Path
    task: Task
    model_spec: ModelSpec
    settings: RunSettings
    execution: ExecutionSettings
    variant: str = ""  # The point of a sweep, or the trial of a search.
    kind: str = "run"
    is_tuned: bool = False
    version: str = VERSION  # Of the release whose settings the run keeps.

    @property
    def directory(self) -> epath.Path:
        names = self.task.name, self.model_spec.name, self.variant
        return layout.get_run_directory(self.workdir, *names, self.settings.seed)

    @property
    def model(self) -> FlatModel:
        return FlatModel(self.model_spec, self.settings.model)

    @property
    def data(self) -> Splits:
        return datasets.load_splits(self.task, self.settings.data, self.execution.tfds_dir)

    @property
    def has_dropout(self) -> bool:
        return self.settings.train.dropout > 0

    @property
    def bucket_seq_lens(self) -> tuple[int, ...]:
        seq_lens = get_bucket_seq_lens(self.data.train, self.settings.data, self.settings.train.buckets)
        if self.model_spec.is_built_in:
            return seq_lens
        # A user's position table need only cover the longest example.
        return tuple(min(seq_len, self.data.max_seq_len) for seq_len in seq_lens)

    @property
    def signature_arguments(self) -> tuple[FlatModel, int, bool]:
        return self.model, max(self.bucket_seq_lens) - 1, self.has_dropout

    def get_precision(self, device: devices.Device) -> str:
        precision = self.settings.train.precision if self.model_spec.supports_dtype else "float32"
        return devices.resolve_precision(precision, device)

    def get_static_config(self, device: devices.Device) -> StaticTrainConfig:
        train = self.settings.train
        return StaticTrainConfig(
            model=self.model,
            bucket_seq_lens=self.bucket_seq_lens,
            batch_size=train.batch_size,
            warmup_fraction=train.warmup_fraction,
            loss=train.loss,
            dtype=self.get_precision(device),
            has_dropout=self.has_dropout,
            optimizer=train.optimizer,
            static_dropout_rate=train.dropout if self.model.adapter.has_static_dropout else 0.0,
        )

    def get_resources(self) -> Resources:
        """The resources that are known without training."""
        state_size, state_size_per_token = self.model.get_state_size() or (None, None)
        return Resources(state_size=state_size, state_size_per_token=state_size_per_token)

    def compute_signature(self) -> Signature | None:
        """None if the model does not fit in memory, which training then reports."""
        try:
            return signing.compute_signature(*self.signature_arguments)
        except devices.OutOfMemoryError:
            return None

    def check_components(self) -> None:
        """Raise a UserError for any fault in the run's task, data or model. Writes nothing."""
        self.get_resources()  # This builds the model.
        max_seq_len = self.data.max_seq_len
        if self.model_spec.is_built_in or layout.is_finished(self.directory):
            return
        if self.compute_signature():  # This takes a gradient, so it fails where training would.
            causality.check_causality(self.model, max_seq_len - 1)

    def create_stored_config(self) -> StoredConfig:
        return StoredConfig(
            version=self.version,
            model_signature=self.compute_signature(),
            task=self.task.name,
            model=self.model_spec.name,
            variant=self.variant,
            kind=self.kind,
            data_checksum=self.data.checksum,
            model_source="" if self.model_spec.is_built_in else USER_SOURCE,
            task_source="" if self.task.is_built_in else USER_SOURCE,
            tuned=self.is_tuned,
            settings=self.settings,
        )
