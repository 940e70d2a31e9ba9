"""The vectorized tasks against their reference implementations, and properties of the generated splits."""

import collections
import dataclasses
import itertools
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference_tasks import ANSWER_FUNCTIONS, extract_repeated_unit, is_dyck_word
from scipy import stats

import ltd_jax
from ltd_jax.config.schema import DataSettings
from ltd_jax.errors import UserError
from ltd_jax.tasks import splits, vocabulary
from ltd_jax.tasks.examples import Examples, parse_prompt
from ltd_jax.tasks.registry import TASKS

SMALL_SETTINGS = DataSettings(train_size=600, validation_size=100, test_size=400)
DEFAULT_CHECKSUMS = {
    "base": "b9ef7b55ec270353",
    "rev": "07261dd90595895f",
    "even": "d15f8baae94781cc",
    "odd": "cfe8a7cdd7815138",
    "sort": "81530027849c2613",
    "pal": "c850c08382da4a20",
    "case": "35fb9e37ae2fad13",
    "period": "1e8e2059116968d4",
    "dyck": "7e3165694ab12907",
}

parametrize_tasks = pytest.mark.parametrize("task_name", TASKS)


def compute_answer_or_none(task_name, target):
    try:
        return ltd_jax.get_task(task_name).answer(target)
    except UserError:
        return None


def sample_target_texts(task_name, count, length):
    """Sample targets over the alphabet "Aa"."""
    rng, letters = np.random.RandomState(0), vocabulary.get_alphabet(2)
    return list(map(vocabulary.decode_tokens, TASKS[task_name].sample_targets(rng, count, length, letters)))


@parametrize_tasks
def test_answers_match_reference_on_all_short_targets(task_name):
    for length in range(1, 6):
        for target in map("".join, itertools.product("abAB", repeat=length)):
            assert compute_answer_or_none(task_name, target) == ANSWER_FUNCTIONS[task_name](target), target


@given(st.sampled_from(list(TASKS)), st.text(string.ascii_letters, min_size=1, max_size=40))
def test_answers_match_reference_on_random_targets(task_name, target):
    assert compute_answer_or_none(task_name, target) == ANSWER_FUNCTIONS[task_name](target)


@parametrize_tasks
def test_generated_examples_match_reference_and_regions(task_name):
    for split_name, examples in splits.generate_splits(TASKS[task_name], SMALL_SETTINGS).to_dict().items():
        regions = splits.get_regions(examples, SMALL_SETTINGS)
        for row, (prompt, completion) in enumerate(examples.to_texts()):
            padding, target, gap = parse_prompt(prompt)
            assert completion == ANSWER_FUNCTIONS[task_name](target) + "2"
            assert len(padding) == examples.padding[row] <= 16
            assert len(target) == examples.length[row] <= 32
            assert len(gap) == examples.gap[row] <= 32
            assert regions[row] == [["in", "gap"], ["length", "both"]][len(target) > 24][len(gap) > 16]
            assert np.count_nonzero(examples.tokens[row]) == 1 + len(prompt + completion)
        if split_name == "test":
            assert collections.Counter(regions) == {"in": 100, "gap": 100, "length": 100, "both": 100}
        else:
            assert set(regions) == {"in"}


@parametrize_tasks
def test_default_splits_are_reproducible_disjoint_and_uniform(task_name):
    data = splits.generate_splits(TASKS[task_name], DataSettings())
    assert data.checksum == DEFAULT_CHECKSUMS[task_name]
    assert set(data.train.to_bytes()).isdisjoint(data.validation.to_bytes() + data.test.to_bytes())
    cell_counts = collections.Counter(zip(data.train.padding, data.train.gap, data.train.length, strict=True))
    valid_length_count = {"pal": 12, "dyck": 12, "period": 14}.get(task_name, 24)
    assert len(cell_counts) == 17 * 17 * valid_length_count
    assert stats.chisquare(list(cell_counts.values())).pvalue > 1e-4


def test_data_seed_changes_examples():
    first, second = (
        splits.generate_splits(TASKS["base"], dataclasses.replace(SMALL_SETTINGS, seed=seed))
        for seed in (0, 1)
    )
    assert first.checksum != second.checksum


def test_dyck_targets_match_exact_distribution():
    words = [word for word in map("".join, itertools.product("aA", repeat=8)) if is_dyck_word(word)]
    expected = collections.Counter(word[:index] + word[index + 1 :] for word in words for index in range(8))
    actual = collections.Counter(sample_target_texts("dyck", 100 * expected.total(), length=7))
    assert actual.keys() == expected.keys()
    actual_counts = [actual[target] for target in expected]
    assert stats.chisquare(actual_counts, [100 * count for count in expected.values()]).pvalue > 1e-3


def test_unit_lengths_are_uniform_over_divisors():
    targets = sample_target_texts("period", 4000, length=12)
    unit_length_counts = collections.Counter(len(extract_repeated_unit(target)) for target in targets)
    assert set(unit_length_counts) == {2, 3, 4, 6}
    assert stats.chisquare(list(unit_length_counts.values())).pvalue > 1e-3


def test_small_language_gives_disjoint_splits_or_error():
    settings = DataSettings(
        train_size=300,
        validation_size=50,
        test_size=40,
        alphabet_size=2,
        max_padding=2,
        max_gap=2,
        max_length=3,
        test_gap=3,
        test_length=4,
    )
    data = splits.generate_splits(TASKS["base"], settings)
    assert set(data.train.to_texts()).isdisjoint(data.validation.to_texts() + data.test.to_texts())
    with pytest.raises(UserError, match="too few distinct strings"):
        splits.generate_splits(TASKS["base"], dataclasses.replace(settings, train_size=50_000))


def test_cap_gap_moves_excess_letters_to_padding():
    examples = Examples.from_texts(["p1ab1wxyz2", "1c1w2"], ["ab2", "c2"])
    assert examples.cap_gap(1).to_texts() == [("xyzp1ab1w2", "ab2"), ("1c1w2", "c2")]


@given(st.text("ab12 \né", max_size=9))
def test_parse_prompt_round_trips_or_raises(prompt):
    non_letters = "".join(character for character in prompt if character not in "ab")
    if non_letters == "112" and prompt.endswith("2") and "11" not in prompt:
        assert "{}1{}1{}2".format(*parse_prompt(prompt)) == prompt
    else:
        with pytest.raises(UserError, match="not in the language"):
            parse_prompt(prompt)
