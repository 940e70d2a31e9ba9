"""Tests of confidence intervals and claim verdicts, on synthetic outcomes with known effects."""

import dataclasses

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import (
    SMALL_DATA,
    make_run,
    make_seed_runs,
)

from ltd_jax.config.schema import RunSettings
from ltd_jax.report.statistics import intervals
from ltd_jax.report.statistics.claims import evaluate_claims
from ltd_jax.report.statistics.comparisons import group_comparisons
from ltd_jax.report.statistics.intervals import Interval
from ltd_jax.report.statistics.seed_groups import AccuracySample, sort_by_validation
from ltd_jax.report.statistics.verdicts import CONTRADICTED, SUPPORTED, UNDECIDED, Condition


def make_sample(*accuracy, example_count=2500):
    return AccuracySample(np.array(accuracy, float), example_count)


def spread_around(mean):
    return [mean - 0.4, mean, mean + 0.4]


def evaluate_claim(claim_number, records):
    (comparison,) = group_comparisons(records)
    return evaluate_claims(comparison.seed_groups + comparison.trials)[claim_number - 1]


def get_verdicts(claim_number, records):
    return [finding.verdict for finding in evaluate_claim(claim_number, records).findings]


def test_t_intervals_match_scipy():
    first, second = make_sample(61, 70, 66, 59), make_sample(40, 52, 41, 47)
    pairs = [
        (intervals.estimate_mean(first), stats.ttest_1samp(first.accuracy, 0)),
        (
            intervals.estimate_paired_difference(first, second),
            stats.ttest_rel(first.accuracy, second.accuracy),
        ),
        (
            intervals.estimate_difference(first, second),
            stats.ttest_ind(first.accuracy, second.accuracy, equal_var=False),
        ),
    ]
    for interval, scipy_result in pairs:
        assert (interval.low, interval.high) == pytest.approx(tuple(scipy_result.confidence_interval()))


def test_zero_variance_falls_back_to_wilson_interval():
    interval = intervals.estimate_mean(make_sample(100, 100, 100, example_count=10))
    wilson = stats.binomtest(10, 10).proportion_ci(method="wilson")
    assert (interval.low, interval.high, interval.is_binomial) == (pytest.approx(100 * wilson.low), 100, True)


def test_false_positive_rate_and_power():
    rng = np.random.default_rng(0)

    def get_detection_rate(effect):
        accuracies = rng.normal([[50 + effect], [50]], [[4], [2]], (600, 2, 3))
        estimates = [
            intervals.estimate_difference(make_sample(*first), make_sample(*second))
            for first, second in accuracies
        ]
        return np.mean([Condition(low=0).get_verdict(interval) != UNDECIDED for interval in estimates])

    assert 0.01 < get_detection_rate(0) < 0.07
    assert get_detection_rate(25) > 0.97


@pytest.mark.parametrize(
    ("condition", "low", "high", "expected"),
    [
        (Condition(-5, 5, is_closed=True), -5, 5, SUPPORTED),
        (Condition(-5, 5, is_closed=True), -9, 9, UNDECIDED),
        (Condition(-5, 5, is_closed=True), 5, 9, UNDECIDED),
        (Condition(-5, 5, is_closed=True), -9, -5, UNDECIDED),
        (Condition(-5, 5, is_closed=True), 5.1, 9, CONTRADICTED),
        (Condition(-5, 5, is_closed=True), -9, -5.1, CONTRADICTED),
        (Condition(low=5), 5.1, 9, SUPPORTED),
        (Condition(low=5), 5, 9, UNDECIDED),
        (Condition(low=5), 1, 5, CONTRADICTED),
        (Condition(high=60), 50, 59, SUPPORTED),
        (Condition(high=60), 50, 61, UNDECIDED),
        (Condition(high=60), 60, 70, CONTRADICTED),
    ],
)
def test_verdict_requires_whole_interval_and_three_seeds(condition, low, high, expected):
    assert condition.get_verdict(Interval((low + high) / 2, low, high, seed_count=3)) == expected
    assert condition.get_verdict(Interval((low + high) / 2, low, high, seed_count=2)) == UNDECIDED


@pytest.mark.parametrize(
    ("claim_number", "task", "scores", "expected"),
    [
        (1, "base", {"gap": spread_around(99)}, SUPPORTED),
        (1, "base", {"gap": [100, 100, 100]}, SUPPORTED),
        (1, "base", {"gap": spread_around(80)}, CONTRADICTED),
        (1, "base", {"gap": [100, 100, 40]}, UNDECIDED),
        (1, "base", {"in_": spread_around(50), "gap": spread_around(50)}, UNDECIDED),
        (1, "base", {"in_": [100, 100, 89], "gap": [100, 100, 89]}, UNDECIDED),
        (1, "base", {"in_": [100, 100, 90, 80], "gap": [100, 99, 90, 0]}, SUPPORTED),
        (2, "base", {"gap": spread_around(99), "length": [10, 20, 15]}, SUPPORTED),
        (2, "base", {"gap": spread_around(70), "length": [68, 68, 68]}, CONTRADICTED),
        (2, "base", {"gap": [100, 100], "length": [0, 0]}, UNDECIDED),
        (3, "sort", {"length": spread_around(55)}, SUPPORTED),
        (3, "sort", {"length": spread_around(45)}, CONTRADICTED),
        (4, "even", {"length": spread_around(55)}, SUPPORTED),
        (4, "even", {"length": spread_around(65)}, CONTRADICTED),
        (5, "odd", {"in_": spread_around(92)}, SUPPORTED),
        (5, "odd", {"in_": spread_around(98)}, CONTRADICTED),
        (5, "odd", {"in_": spread_around(95)}, UNDECIDED),
    ],
)
def test_single_group_claims(claim_number, task, scores, expected):
    assert get_verdicts(claim_number, make_seed_runs(scores, task=task)) == [expected]


def test_validation_ranking_breaks_ties_by_loss_and_puts_missing_metrics_last():
    best_validations = {
        "a": (np.nan, np.nan),
        "b": (90, 0.2),
        "c": (90 + 1e-12, 0.3),
        "d": (95, 0.9),
        "e": (90, 0.2),
    }
    records = [make_run(variant=name, best_validation=metrics) for name, metrics in best_validations.items()]
    (comparison,) = group_comparisons(records)
    assert [group.variant for group in sort_by_validation(comparison.seed_groups)] == list("dbeca")


def test_ten_examples_per_region_are_undecided():
    tiny_data = dataclasses.replace(SMALL_DATA, test_size=40)
    assert get_verdicts(1, make_seed_runs({"gap": [100] * 3}, data=tiny_data)) == [UNDECIDED]


def test_paper_exceptions_are_evaluated_but_not_counted():
    records = make_seed_runs({"length": spread_around(20)}, task="sort", model="mamba")
    records += make_seed_runs({"length": spread_around(80)}, task="sort", model="lstm")
    assert get_verdicts(3, records) == [SUPPORTED, CONTRADICTED]
    assert evaluate_claim(3, records).verdict_counts == {SUPPORTED: 1}


def make_size_runs(width, length, in_=99, learning_rate=0.01, validation_accuracy=99, **fields):
    return make_seed_runs(
        {"in_": spread_around(in_), "length": spread_around(length)},
        variant=f"model.width={width},train.learning_rate={learning_rate}",
        settings={"model.width": width, "train.learning_rate": learning_rate},
        param_count=width**2,
        best_validation=(validation_accuracy, 0.1),
        **fields,
    )


@pytest.mark.parametrize(("largest_accuracy", "expected"), [(31, SUPPORTED), (60, CONTRADICTED)])
def test_claim_6_starts_from_the_smallest_size_that_solves(largest_accuracy, expected):
    records = (
        make_size_runs(16, 1, in_=40, tuned=True)
        + make_size_runs(32, 30, tuned=True)
        + make_size_runs(128, largest_accuracy, tuned=True)
    )
    (finding,) = evaluate_claim(6, records).findings
    assert (finding.verdict, finding.interval.estimate) == (expected, pytest.approx(largest_accuracy - 30))


def test_claim_6_selects_learning_rate_by_validation():
    records = make_size_runs(32, 30) + make_size_runs(32, 2, learning_rate=0.1, validation_accuracy=95)
    records += make_size_runs(128, 31) + make_size_runs(128, 90, learning_rate=0.1, validation_accuracy=98)
    assert get_verdicts(6, records) == [SUPPORTED]


def test_claim_6_requires_tuned_learning_rates_and_ignores_trials():
    assert get_verdicts(6, make_size_runs(32, 30) + make_size_runs(128, 31)) == [UNDECIDED]
    trial_fields = {"kind": "trial", "tuned": True}
    trials = make_size_runs(32, 30, **trial_fields) + make_size_runs(128, 31, **trial_fields)
    assert get_verdicts(6, trials) == []


def make_ranking_runs(models, spread=0.4):
    return [
        record
        for model, scores in models.items()
        for task, score in zip(("base", "rev", "sort"), scores, strict=False)
        for record in make_seed_runs(
            dict.fromkeys(("gap", "length", "both"), [score - spread, score, score + spread]),
            task=task,
            model=model,
        )
    ]


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ({"lstm": (80, 40, 10), "mamba": (40, 80, 10)}, SUPPORTED),
        ({"lstm": (80, 40, 10), "mamba": (60, 50, 10)}, CONTRADICTED),
        ({"lstm": (80, 40), "mamba": (50, 52)}, CONTRADICTED),
        ({"lstm": (80, 40), "mamba": (50, 55)}, UNDECIDED),
        ({"lstm": (80, 40, 10)}, UNDECIDED),
    ],
)
def test_claim_7_requires_one_rank_reversal(models, expected):
    assert evaluate_claim(7, make_ranking_runs(models)).overall_verdict == expected


def test_claim_7_is_corrected_for_the_number_of_pairs():
    two_task_runs = make_ranking_runs({"lstm": (62, 50), "mamba": (50, 62)}, spread=2)
    three_task_runs = make_ranking_runs({"lstm": (62, 50, 9), "mamba": (50, 62, 9)}, spread=2)
    assert evaluate_claim(7, two_task_runs).overall_verdict == SUPPORTED
    assert evaluate_claim(7, three_task_runs).overall_verdict == UNDECIDED


@pytest.mark.parametrize(
    ("claim_number", "task", "region", "model_scores", "baseline_scores", "expected"),
    [
        (8, "base", "length", spread_around(60), spread_around(20), SUPPORTED),
        (8, "case", "length", spread_around(20), spread_around(60), CONTRADICTED),
        (8, "odd", "length", spread_around(20), spread_around(60), SUPPORTED),
        (8, "period", "length", spread_around(20), spread_around(20), UNDECIDED),
        (8, "base", "length", [0, 0, 0], [0, 0, 0], UNDECIDED),
        (8, "base", "length", [100, 100, 100], [0, 0, 0], SUPPORTED),
        (9, "rev", "gap", spread_around(90), [50, 50, 50], SUPPORTED),
        (9, "dyck", "gap", spread_around(50), spread_around(90), CONTRADICTED),
        (9, "sort", "length", spread_around(90), spread_around(50), SUPPORTED),
        (9, "sort", "gap", spread_around(90), spread_around(50), UNDECIDED),
    ],
)
def test_ablation_claims(claim_number, task, region, model_scores, baseline_scores, expected):
    models = ("lstm_attention", "lstm") if claim_number == 8 else ("transformer_nope", "transformer")
    records = make_seed_runs({region: model_scores}, task=task, model=models[0])
    records += make_seed_runs({region: baseline_scores}, task=task, model=models[1])
    assert get_verdicts(claim_number, records) == [expected]


def make_claim_9_runs(**transformer_fields):
    scores = {"in_": transformer_fields.pop("in_", spread_around(99)), "gap": spread_around(20)}
    records = make_seed_runs({"gap": spread_around(90)}, task="rev", model="transformer_nope")
    return records + make_seed_runs(scores, task="rev", model="transformer", **transformer_fields)


@pytest.mark.parametrize(
    ("fields", "expected", "note"),
    [
        ({"settings": {"train.steps": 6}}, UNDECIDED, "not equal: 2,560,000 and 768"),
        ({"settings": {"train.batch_size": 64}}, UNDECIDED, "not equal"),
        ({"settings": {"train.steps": 40_000, "train.batch_size": 64}}, SUPPORTED, ""),
        ({"token_count": 1000}, SUPPORTED, ""),
        ({"in_": spread_around(20)}, UNDECIDED, "3 of 3 seeds of transformer did not learn"),
        ({"in_": [99, 99, 20]}, UNDECIDED, "1 of 3 seeds of transformer did not learn"),
    ],
)
def test_ablation_needs_equal_budgets_and_runs_that_learned(fields, expected, note):
    (finding,) = evaluate_claim(9, make_claim_9_runs(**fields)).findings
    assert finding.verdict == expected and note in finding.note


@pytest.mark.parametrize(("claim_number", "task"), [(3, "sort"), (4, "even"), (5, "odd")])
def test_run_that_did_not_learn_gives_no_verdict(claim_number, task):
    untrained = make_seed_runs({"in_": spread_around(1)}, task=task)
    copying = make_seed_runs({"in_": spread_around(62)}, task=task, baselines={"copy": {"in": 62.0}})
    assert get_verdicts(claim_number, untrained) == get_verdicts(claim_number, copying) == [UNDECIDED]


def test_seed_that_did_not_learn_is_excluded_from_interval():
    (finding,) = evaluate_claim(5, make_seed_runs({"in_": [*spread_around(98), 0]}, task="odd")).findings
    assert (finding.verdict, finding.interval.seed_count) == (CONTRADICTED, 3)
    assert finding.interval.estimate == pytest.approx(98)


@pytest.mark.parametrize("fault", ["budget", "learning"])
def test_size_and_ranking_claims_need_equal_budgets_and_runs_that_learned(fault):
    def add_fault(record):
        if fault == "budget":
            settings = RunSettings.from_flat_dict(record.settings.to_flat_dict() | {"train.steps": 6})
            return dataclasses.replace(record, settings=settings)
        correct = record.outcomes["correct"] * (record.outcomes["region"] != "in")
        return dataclasses.replace(record, outcomes=record.outcomes.assign(correct=correct))

    assert get_verdicts(
        6, [*make_size_runs(32, 30, tuned=True), *map(add_fault, make_size_runs(128, 31, tuned=True))]
    ) == [UNDECIDED]
    records = [
        *make_ranking_runs({"lstm": (80, 40)}),
        *map(add_fault, make_ranking_runs({"mamba": (40, 80)})),
    ]
    assert evaluate_claim(7, records).overall_verdict == UNDECIDED


def test_models_on_different_data_are_not_compared():
    records = make_seed_runs({"length": spread_around(60)}, model="lstm_attention")
    records += make_seed_runs({"length": spread_around(20)}, data=dataclasses.replace(SMALL_DATA, seed=1))
    assert [
        evaluate_claims(comparison.seed_groups)[7].findings for comparison in group_comparisons(records)
    ] == [[], []]
