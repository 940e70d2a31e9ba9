"""A run's `resources.json`: its throughput, and the size of its generation state."""

import itertools
from types import SimpleNamespace

import linen_models
import pytest
import tiny

import ltd_jax
from ltd_jax.config.schema import ModelSettings
from ltd_jax.models import MODELS
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import load_model_spec
from ltd_jax.runtime import files
from ltd_jax.training import trainer
from ltd_jax.training.compilation import CompiledTrainStep
from ltd_jax.workdir.resources import Resources, read_resources


def test_throughput_counts_only_the_steps_after_the_first(command, monkeypatch, tmp_path):
    step_seconds, durations, token_counts = itertools.chain([100.0], itertools.repeat(0.5)), [], []
    dispatch_chunk = CompiledTrainStep.dispatch_chunk

    def advance_clock_and_dispatch(self, state, hyperparameters, chunk):
        durations.extend(itertools.islice(step_seconds, len(chunk.tokens)))
        token_counts.extend(chunk.token_counts[:, 0])
        return dispatch_chunk(self, state, hyperparameters, chunk)

    monkeypatch.setattr(CompiledTrainStep, "dispatch_chunk", advance_clock_and_dispatch)
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: sum(durations)))
    monkeypatch.setattr(trainer.Trainer, "_synchronize_early_stopping", lambda *_: durations.append(1e3))
    command(tiny.CONFIG_FLAG, "--workdir=w")
    directory = files.resolve_path(tmp_path / "w/runs/base-lstm-seed0")
    expected = Resources(state_size=32, state_size_per_token=0)
    measurements = {"tokens_per_second": sum(token_counts[1:]) / (19 * 0.5), "group_size": 1}
    assert read_resources(directory) == expected.model_copy(update=measurements)

    for name in ("resources.json", "outcomes.csv.gz"):
        (directory / name).unlink()
    command(tiny.CONFIG_FLAG, "--workdir=w")
    assert read_resources(directory) == expected


@pytest.mark.parametrize("name", MODELS)
def test_built_in_model_declares_its_state_size(name):
    sizes = MODELS[name](56, 16, 2).get_state_size()
    expected = {"lstm_attention": (64, 16), "transformer": (0, 64), "mamba": (2 * (32 * 16 + 32 * 3), 0)}
    assert sum(sizes) > 0 and sizes == expected.get(name, sizes)


def test_user_state_size_is_optional_and_validated(implicit_rank_promotion):
    class Invalid(linen_models.FixedPositions):
        def get_state_size(self):
            return self.width

    settings = ModelSettings(4, 1)
    assert FlatModel(load_model_spec(linen_models.FixedPositions), settings).get_state_size() is None
    with pytest.raises(ltd_jax.UserError, match=r"returned 4\. Return two non-negative integers"):
        FlatModel(load_model_spec(Invalid), settings).get_state_size()
