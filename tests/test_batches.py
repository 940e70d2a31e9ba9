"""Batch sampling: epochs, length buckets and the curriculum."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltd_jax.config.schema import DataSettings
from ltd_jax.data import batches
from ltd_jax.data.curriculum import Curriculum
from ltd_jax.data.pipeline import BatchPipeline
from ltd_jax.tasks import splits
from ltd_jax.tasks.registry import TASKS

CURRICULUM_DATA_SETTINGS = DataSettings(train_size=6000, validation_size=4, test_size=4)


@pytest.mark.parametrize("name", TASKS)
def test_epoch_contains_every_example_once_and_untruncated(name):
    settings = DataSettings(train_size=960, validation_size=4, test_size=4)
    examples = splits.generate_splits(TASKS[name], settings).train
    bucket_seq_lens = batches.get_bucket_seq_lens(examples, settings, 4)
    sampler = batches.BatchSampler(examples, bucket_seq_lens, 16, seed=0)
    indices = sampler.get_example_indices(0, 130)
    for epoch in (indices[:60], indices[60:120]):
        assert sorted(epoch.ravel()) == list(range(960))
    for step, (batch,) in enumerate(batches.stack_batches([sampler], 0, 60)):
        token_count = np.count_nonzero(batch[:, : bucket_seq_lens[step % 4]])
        assert token_count == examples.seq_len[indices[step]].sum()
    for start, stop in [(0, 1), (57, 63), (3, 130)]:
        np.testing.assert_array_equal(sampler.get_example_indices(start, stop), indices[start:stop])
    assert not np.array_equal(indices[0], indices[60])
    reseeded_sampler = batches.BatchSampler(examples, bucket_seq_lens, 16, seed=1)
    assert not np.array_equal(indices[:1], reseeded_sampler.get_example_indices(0, 1))


def create_sampler(task, curriculum):
    examples = splits.generate_splits(TASKS[task], CURRICULUM_DATA_SETTINGS).train
    bucket_seq_lens = batches.get_bucket_seq_lens(examples, CURRICULUM_DATA_SETTINGS, 4)
    sampler = batches.BatchSampler(examples, bucket_seq_lens, 32, 0, curriculum)
    return examples, np.array(bucket_seq_lens), sampler


@pytest.mark.parametrize("task", ["base", "odd", "period", "dyck"])
def test_curriculum_batches_fit_buckets_and_end_on_full_distribution(task):
    examples, bucket_seq_lens, sampler = create_sampler(task, Curriculum(CURRICULUM_DATA_SETTINGS, 400))
    indices = sampler.get_example_indices(0, 500)
    batch_seq_lens = bucket_seq_lens[sampler.get_bucket_indices(0, 500)]
    assert (examples.seq_len[indices].max(axis=1) <= batch_seq_lens).all()
    assert examples.length[indices[:40]].mean() < 5 and examples.length[indices[390:400]].max() >= 22
    np.testing.assert_array_equal(indices[400:], create_sampler(task, None)[2].get_example_indices(400, 500))
    for start, stop in [(0, 1), (63, 65), (390, 410), (450, 451)]:
        np.testing.assert_array_equal(sampler.get_example_indices(start, stop), indices[start:stop])


def test_curriculum_samples_eligible_examples_uniformly():
    examples, _, sampler = create_sampler("base", Curriculum(CURRICULUM_DATA_SETTINGS, 10**6))
    indices = sampler.get_example_indices(700_000, 701_000)  # 3 + floor(22 * 0.7**2) is 13.
    for column, expected in [(examples.length, range(1, 14)), (examples.gap, range(17))]:
        values, counts = np.unique(column[indices], return_counts=True)
        assert values.tolist() == list(expected)
        np.testing.assert_allclose(counts, counts.mean(), rtol=0.25)


@given(st.integers(0, 30), st.integers(1, 20), st.lists(st.integers(1, 25), min_size=1))
def test_pipeline_batches_depend_only_on_the_step(start_step, steps_per_chunk, sizes):
    curriculum = Curriculum(CURRICULUM_DATA_SETTINGS, 20)
    examples, _, sampler = create_sampler("base", curriculum)
    pipeline = BatchPipeline([create_sampler("base", curriculum)[2]], start_step, 50, steps_per_chunk)
    step, sizes = start_step, itertools.cycle(sizes)
    while step < 50:
        max_stop_step = step + next(sizes)
        chunk = pipeline.read_chunk(max_stop_step)
        assert chunk.start_step == step < chunk.stop_step <= min(max_stop_step, 50)
        for tokens, bucket_index, token_counts in zip(*chunk[1:], strict=True):
            batch = examples[sampler.get_example_indices(step, step + 1)[0]]
            seq_len = batch.seq_len.max()
            np.testing.assert_array_equal(tokens[0, :, :seq_len], batch.tokens[:, :seq_len])
            assert token_counts.tolist() == [(batch.seq_len - 1).sum()]
            assert bucket_index == sampler.get_bucket_indices(step, step + 1)[0]
            step += 1
