"""The diagnosis against planted faults, and the limit search against brute force."""

import http.server
import itertools
import json
import random
import re
import threading
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from analysis import planted_faults
from analysis.planted_faults_models import Fault, PlantedModel
from ltd_jax.config.schema import DataSettings, ModelSettings
from ltd_jax.diagnosis.conditions import ExampleSampler
from ltd_jax.diagnosis.limit_search import search_limit
from ltd_jax.diagnosis.prober import Prober
from ltd_jax.diagnosis.subject import ProbeUnavailableError
from ltd_jax.diagnosis.text_subject import TextSubject
from ltd_jax.diagnosis.trained_subject import TrainedSubject
from ltd_jax.evaluation.evaluator import Evaluator
from ltd_jax.models.adapters.flat_model import FlatModel
from ltd_jax.models.registry import load_model_spec
from ltd_jax.tasks.examples import parse_prompt
from ltd_jax.tasks.registry import TASKS
from ltd_jax.tasks.vocabulary import FIRST_LOWERCASE, MARKER_1, MARKER_2
from ltd_jax.workdir.diagnosis import Caps, Probe

SMALL_CAPS = Caps(gap=28, padding=28, length=12)


def diagnose_function(generate, task="base", caps=SMALL_CAPS):
    return planted_faults.diagnose_with_ranges(TextSubject(generate), task, "quick", caps)


def get_detected_limits(diagnosis):
    return {
        finding.cause: finding.limit and finding.limit.value
        for finding in diagnosis.findings
        if finding.is_detected
    }


def test_sample_of_published_models_is_reproduced():
    published = pd.read_csv(planted_faults.RESULTS_PATH)
    is_sampled = published["faults"].fillna("").str.fullmatch(r"|\w+|(position|distance)\+(length|stopping)")
    seeds = published[is_sampled].drop_duplicates("faults")["seed"].tolist()
    actual = planted_faults.score_models(seeds)
    expected = published[published["seed"].isin(seeds)]
    assert (
        len(seeds) == 12 and planted_faults.check_verdicts(actual).groupby(actual["seed"]).all().sum() >= 11
    )
    for column in ("truth", "verdict", "limit", "true_limit"):
        message = "Run `python -m analysis.planted_faults`."
        assert actual[column].dropna().tolist() == expected[column].dropna().tolist(), message


def test_published_models_meet_the_target():
    published = pd.read_csv(planted_faults.RESULTS_PATH)
    is_exact = planted_faults.check_verdicts(published).groupby(published["seed"]).all()
    assert len(is_exact) >= 200 and is_exact.mean() >= 0.95 and set(published["task"]) == set(TASKS)


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        # Long targets fail too, at the same T + D + 2 as their controls.
        ({"distance": Fault("span", 12, 1)}, {"distance": 4}),
        # The control for length fails first, because of its gap.
        ({"distance": Fault("gap", 5, 1), "length": Fault("length", 10, 1)}, {"distance": 5, "length": 10}),
        # 75% at length 8, which a mean over lengths 7 and 8 would put near the threshold.
        ({"length": Fault("length", 7, 4)}, {"length": 7}),
        ({"padding_only": Fault("padding", 9, 1)}, {}),
    ],
)
def test_confounded_faults_are_separated(faults, expected):
    assert get_detected_limits(diagnose_function(PlantedModel(0, "base", "quick", faults))) == expected


def test_cause_behind_an_earlier_limit_is_not_tested():
    faults = {"position": Fault("prompt_letters", 20, 1), "distance": Fault("gap", 26, 1)}
    diagnosis = diagnose_function(PlantedModel(0, "base", "quick", faults))
    assert get_detected_limits(diagnosis) == {"position": 20}
    assert diagnosis.get_finding("distance").is_detected is None


def test_padding_failure_sets_no_upper_limit_on_position():
    faults = {"padding_only": Fault("padding", 9, 1), "distance": Fault("gap", 24, 1)}
    diagnosis = diagnose_function(PlantedModel(0, "base", "quick", faults))
    position = diagnosis.get_finding("position")
    assert diagnosis.get_finding("distance").is_detected is None  # Its control needs long padding.
    assert position.is_detected is None and position.limit.is_lower_bound and position.limit.value >= 24


def test_position_is_not_detected_within_sampling_error_of_the_threshold():
    def generate(prompts):
        # Every ninth long prompt fails, which is 88.9% against a threshold of 90%.
        return [
            "" if len(prompt) > 24 and next(long_prompt_indices) % 9 == 0 else parse_prompt(prompt)[1]
            for prompt in prompts
        ]

    long_prompt_indices = itertools.count()
    position = diagnose_function(generate).get_finding("position")
    assert position.is_detected is None and "sampling error" in position.evidence


def test_failure_at_every_other_length_is_found():
    def generate(prompts):
        targets = [parse_prompt(prompt)[1] for prompt in prompts]
        return [target[::-1] if len(target) in (3, 5) else target for target in targets]

    assert get_detected_limits(diagnose_function(generate, "even")) == {"length": 6}


def test_empty_answers_follow_no_rule():
    """On `period`, "letters seen once" is always empty."""
    diagnosis = diagnose_function(lambda prompts: [""] * len(prompts), "period")
    assert set(get_detected_limits(diagnosis)) == {"not_learned"}


@pytest.mark.parametrize(("is_otherwise_right", "expected"), [(False, True), (True, False)])
def test_rule_followed_on_a_minority_of_strings_needs_to_outnumber_right_answers(
    is_otherwise_right, expected
):
    def generate(prompts):
        targets = [parse_prompt(prompt)[1] for prompt in prompts]
        others = [target[::-1] if is_otherwise_right else "wrong" for target in targets]
        return [target if target[0] < "T" else other for target, other in zip(targets, others, strict=True)]

    finding = diagnose_function(generate, "rev").get_finding("shortcut")
    assert finding.is_detected is expected and "and is right on" in finding.evidence


@pytest.mark.parametrize(
    ("condition", "control"),
    [("gap", "gap_control"), ("length", "length_control"), ("length", "length_padding_control")],
)
def test_control_matches_its_probe_row_by_row(condition, control):
    sampler = ExampleSampler(TASKS["base"], DataSettings(), list(range(1, 129)))
    examples = sampler.sample_examples(condition, 50, 32)
    controls = sampler.sample_examples(control, 50, 32, control_value=16)
    assert set(getattr(examples, condition)) == {50} and set(getattr(controls, condition)) == {16}
    np.testing.assert_array_equal(controls.prompt_seq_len, examples.prompt_seq_len)
    if control == "length_control":
        np.testing.assert_array_equal(controls.length + controls.gap, examples.length + examples.gap)


class CompletionHandler(http.server.BaseHTTPRequestHandler):
    model = PlantedModel(0, "base", "quick", {"distance": Fault("gap", 37, 1)})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        choices = [{"text": text} for text in self.model(request["prompt"])]
        self.wfile.write(json.dumps({"choices": choices}).encode())


def test_documented_served_model_is_diagnosed(command, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/diagnosis.md").read_text(encoding="utf-8")
    Path("mine.py").write_text(re.search(r"(?s)## A served model.*?```python\n(.*?)```", page)[1])
    with http.server.HTTPServer(("127.0.0.1", 0), CompletionHandler) as server:
        monkeypatch.setenv("MODEL_URL", f"http://127.0.0.1:{server.server_port}/v1/completions")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            command(*re.search(r"(?m)^ltd-jax (diagnose --config=.*)", page)[1].split())
        finally:
            server.shutdown()
    table = pd.read_csv("DIR/diagnosis.csv")
    assert table.loc[table["detected"], ["cause", "limit"]].to_numpy().tolist() == [["distance", 37]]
    assert all(f"`{column}`" in page for column in table.columns)


class TableProber(Prober):
    """Reports `correct_counts[value]` of 100, and cannot score a value that is not a key."""

    def __init__(self, correct_counts):
        super().__init__(None, None, baseline=100)
        self.correct_counts, self.call_count = correct_counts, 0

    def measure_accuracy(self, condition, value, metric):
        self.call_count += 1
        if value not in self.correct_counts:
            raise ProbeUnavailableError("unavailable")
        count = self.correct_counts[value]
        return Probe(condition=condition, value=value, metric=metric, correct_count=count, total_count=100)


@pytest.mark.parametrize("condition", ["gap", "length"])
def test_limit_search_equals_a_linear_scan(condition):
    rng = random.Random(0)
    for _ in range(300):
        values = sorted(rng.sample(range(200), rng.randint(1, 100)))
        counts = sorted(rng.choices([100, 100, 93, 88, 50, 0], [rng.random() ** 3 for _ in range(6)], k=100))
        available_values = values[: rng.choice([len(values), rng.randint(0, len(values))])]
        correct_counts = dict(zip(available_values, reversed(counts), strict=False))
        prober = TableProber(correct_counts)
        result = search_limit(prober, condition, values, rng.choice(values))

        holding = [value for value, count in correct_counts.items() if count >= 90]
        failing = [value for value, count in correct_counts.items() if count < 90]
        assert (result.limit and result.limit.value) == max(holding, default=None)
        assert (result.first_failing and result.first_failing.value) == min(failing, default=None)
        assert bool(result.unavailable_reason) == (not failing and available_values != values)
        assert prober.call_count <= 40
        if limit := result.limit:
            # 93 and 88 of 100 are within sampling error of the threshold, so they bound no interval.
            assert limit.is_lower_bound == (not failing)
            assert limit.low is None or correct_counts[limit.low] == 100
            assert limit.high is None or correct_counts[values[values.index(limit.high) + 1]] <= 50


def test_interval_extends_past_an_inconclusive_failure():
    prober = TableProber(dict(enumerate([100, 100, 88, 88, 88, 88, 50, 0])))
    limit = search_limit(prober, "gap", range(8), trained_max=2).limit
    assert (limit.low, limit.value, limit.high) == (1, 1, 5)


class CopyModel(nn.Module):
    """Solves `base` by indexing. Subclasses plant a fault."""

    vocab_size: int
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        positions, marker_counts = jnp.arange(tokens.shape[1])[None], (tokens == MARKER_1).cumsum(axis=1)
        target_start = (marker_counts == 0).sum(axis=1, keepdims=True) + 1
        length = (marker_counts == 1).sum(axis=1, keepdims=True) - 1
        prompt_end = (tokens == MARKER_2).argmax(axis=1, keepdims=True)
        steps, gap = positions - prompt_end, prompt_end - target_start - length - 1
        letters = jnp.take_along_axis(tokens, target_start + steps, axis=1, mode="clip")
        logits = 10 * jax.nn.one_hot(jnp.where(steps == length, MARKER_2, letters), self.vocab_size)
        scale = self.param("scale", nn.initializers.ones, ())
        return scale * self.add_fault(logits, steps[..., None], gap[..., None])


class EarlyStopAndFadingMemory(CopyModel):
    def add_fault(self, logits, steps, gap):
        logits += 20 * (steps >= 8) * jax.nn.one_hot(jnp.full((1, 1), MARKER_2), self.vocab_size)
        return logits + 30 * (gap > 13) * jax.nn.one_hot(jnp.full((1, 1), FIRST_LOWERCASE), self.vocab_size)


class NonfinitePositionTable(CopyModel):
    def add_fault(self, logits, steps, gap):
        return logits + jnp.take(jnp.zeros((1, 40, 1)), jnp.arange(logits.shape[1]), axis=1)


class RaisingPositionTable(CopyModel):
    def add_fault(self, logits, steps, gap):
        return logits + jnp.zeros((1, 47, 1))[:, : logits.shape[1]]


def diagnose_module(module, caps):
    model = FlatModel(load_model_spec(module), ModelSettings(1, 1))
    subject = TrainedSubject(Evaluator(model, jax.devices()[0]), np.ones(model.flat_size, np.float32))
    return planted_faults.diagnose_with_ranges(subject, "base", "quick", caps)


def test_teacher_forcing_sees_the_letters_behind_an_early_stop():
    diagnosis = diagnose_module(EarlyStopAndFadingMemory, Caps(gap=20, padding=20, length=12))
    assert get_detected_limits(diagnosis) == {"distance": 13, "stopping": 8}
    assert [diagnosis.get_finding(cause).is_detected for cause in ("position", "length")] == [False, False]
    assert {dependency_map.cause for dependency_map in diagnosis.dependency_maps} == {
        None,
        "distance",
        "stopping",
    }


@pytest.mark.parametrize(
    ("module", "max_seq_len", "reason"),
    [(NonfinitePositionTable, 41, "non-finite logits"), (RaisingPositionTable, 48, "incompatible shapes")],
)
def test_end_of_a_position_table_gives_a_lower_bound_and_no_cause(module, max_seq_len, reason):
    # Besides its letters, a string has START, 4 markers and an answer of up to 6 letters.
    max_prompt_letters = max_seq_len - 11
    diagnosis = diagnose_module(module, Caps(gap=20, padding=max_prompt_letters - 9, length=12))
    position = diagnosis.get_finding("position")
    assert not get_detected_limits(diagnosis) and position.is_detected is None and reason in position.evidence
    assert position.limit.is_lower_bound and position.limit.value == max_prompt_letters
