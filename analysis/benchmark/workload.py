"""The training workload of both frameworks, built by ltd-jax: batches, parameters and hyperparameters."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from analysis.benchmark.cases import BenchmarkCase
from ltd_jax.config.schema import DataSettings, ModelSettings, TrainSettings
from ltd_jax.data import batches
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import load_model_spec
from ltd_jax.tasks import splits
from ltd_jax.tasks.examples import Examples
from ltd_jax.tasks.registry import TASKS
from ltd_jax.training.train_step import Hyperparameters, StaticTrainConfig

# The paper's ranges. Fewer examples are faster to sample, and change no batch shape.
_DATA_SETTINGS = DataSettings(train_size=40_000, validation_size=1, test_size=4)
_TRAIN_SETTINGS = TrainSettings()
# Without warm-up, a schedule this long keeps the learning rate constant.
_SCHEDULE_STEP_COUNT = 10**9
_SAVED_ROUND_COUNT = 64


@dataclass(frozen=True)
class Workload:
    """The inputs of concurrent training runs. Each list has one entry per run."""

    static_config: StaticTrainConfig
    run_batches: list[batches.BatchSampler]
    hyperparameters: list[Hyperparameters]

    @property
    def tokens_per_step(self) -> float:
        """The mean over runs, excluding padding."""
        return float(np.mean([hyperparameters.batch_tokens for hyperparameters in self.hyperparameters]))

    @property
    def flops_per_token(self) -> float:
        """Forward and backward FLOPs of the weight matrices. Excludes attention and the scan."""
        shapes = self.static_config.model.shapes
        return 6.0 * sum(np.prod(shape) for name, shape in shapes.items() if name.endswith("/kernel"))

    def save(self, path: Path) -> None:
        """Write the workload to the .npz file `path` for the PyTorch workers, which must not import JAX."""
        model, bucket_seq_lens = self.static_config.model, self.static_config.bucket_seq_lens
        hyperparameters = Hyperparameters.stack(self.hyperparameters)
        arrays: dict[str, Any] = {
            "tokens": batches.stack_batches(self.run_batches, 0, _SAVED_ROUND_COUNT * len(bucket_seq_lens)),
            "bucket_seq_lens": bucket_seq_lens,
            "learning_rate": hyperparameters.learning_rate,
            "weight_decay": hyperparameters.weight_decay,
            "clip_norm": hyperparameters.clip_norm,
            "batch_tokens": hyperparameters.batch_tokens,
        }
        for run_index, run_hyperparameters in enumerate(self.hyperparameters):
            params = model.unflatten_params(model.init_flat_params(run_hyperparameters.seed))
            arrays |= {f"{run_index}:{name}": param for name, param in params.items()}
        np.savez(path, **arrays)


@functools.cache
def build_workload(case: BenchmarkCase, run_count: int) -> Workload:
    """Return `run_count` runs of `case`. Run i trains the i-th task with seed i, like a column of Table 1."""
    task_names = list(TASKS)
    run_examples = [_generate_examples(task_names[index % len(task_names)]) for index in range(run_count)]
    run_seq_lens = [
        batches.get_bucket_seq_lens(examples, _DATA_SETTINGS, _TRAIN_SETTINGS.buckets)
        for examples in run_examples
    ]
    bucket_seq_lens = tuple(map(max, zip(*run_seq_lens, strict=True)))
    model = FlatModel(load_model_spec(case.model), ModelSettings(width=case.width, layers=case.layers))
    static_config = StaticTrainConfig(
        model, bucket_seq_lens, case.batch_size, 0.0, "string", case.precision, has_dropout=False
    )
    run_batches = [
        batches.BatchSampler(examples, bucket_seq_lens, case.batch_size, seed)
        for seed, examples in enumerate(run_examples)
    ]
    hyperparameters = [
        _make_hyperparameters(examples, case.batch_size, seed) for seed, examples in enumerate(run_examples)
    ]
    return Workload(static_config, run_batches, hyperparameters)


@functools.cache
def _generate_examples(task_name: str) -> Examples:
    return splits.generate_splits(TASKS[task_name], _DATA_SETTINGS).train


def _make_hyperparameters(examples: Examples, batch_size: int, seed: int) -> Hyperparameters:
    return Hyperparameters(
        learning_rate=_TRAIN_SETTINGS.learning_rate,
        weight_decay=_TRAIN_SETTINGS.weight_decay,
        dropout=0,
        clip_norm=_TRAIN_SETTINGS.clip_norm,
        steps=_SCHEDULE_STEP_COUNT,
        batch_tokens=batch_size * (examples.seq_len - 1).mean(),
        seed=seed,
    )
