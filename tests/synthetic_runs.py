"""Synthetic run records with known accuracy, for testing the report without training.

A probability function maps a frame of test examples to each one's probability of being correct.
"""

import dataclasses
import zlib

import numpy as np
import pandas as pd

from ltd_jax.config.schema import REGIONS, DataSettings, RunSettings
from ltd_jax.report import paper
from ltd_jax.workdir.diagnosis import CAUSES, Caps, DependencyMap, Diagnosis, Finding, Limit, Probe
from ltd_jax.workdir.records import RunRecord

PAPER_DATA = DataSettings()
SMALL_DATA = DataSettings(test_size=2000, max_padding=4, max_gap=4, max_length=6, test_gap=12, test_length=10)


def make_fixed_accuracy(in_=100, **accuracy_by_region):
    """Return a probability function that gives each region exactly this accuracy, in percent."""
    accuracy_by_region["in"] = in_

    def get_probability(examples):
        regions = examples.groupby("region")["region"]
        accuracy = examples["region"].map(lambda region: accuracy_by_region.get(region, 0))
        return regions.cumcount() < (accuracy * regions.transform("size") / 100).round()

    return get_probability


def make_cutoff(gap=np.inf, length=np.inf):
    """Return a probability function that is 1 up to `gap` and `length`, and 0 beyond either."""
    return lambda examples: (examples["gap"] <= gap) & (examples["length"] <= length)


def make_run(
    task="base",
    model="lstm",
    seed=0,
    probability=None,
    data=SMALL_DATA,
    settings=None,
    best_validation=(99, 0.1),
    **fields,
):
    """Return a `RunRecord` with outcomes drawn from `probability`, which by default solves trained lengths.

    `settings` is a flat config, `best_validation` is (accuracy, loss), and `fields` override record fields.
    """
    probability = probability or make_cutoff(length=data.max_length)
    rng, examples = _make_rng(task, model, seed, fields.get("variant")), _make_examples(task, data)
    uniforms, completion_lengths = rng.random(len(examples)), examples["completion_length"]
    correct = uniforms < probability(examples)
    control_correct = uniforms < probability(examples.assign(gap=examples["gap"].clip(upper=data.max_gap)))
    outcomes = examples.assign(
        correct=correct.astype(int),
        correct_tokens=completion_lengths - ~correct,
        first_error=np.where(correct, -1, rng.binomial(completion_lengths - 1, 0.7)),
        control_correct=np.where(examples["region"] == "gap", control_correct, -1),
    )
    if task == "dyck":
        outcomes["valid_repair"] = (correct | (examples.index % 2 == 0)).astype(int)
    failure = {"region": "length", "prompt": "xy1abcdefg1pq2", "completion": "abcdefg2", "first_error": 4}
    defaults = {
        "data_checksum": f"{zlib.crc32(repr((task, data)).encode()):08x}",
        "environment": {"device": "cpu", "precision": "float32"},
        "failures": [] if correct.all() else [failure | {"predicted": "abcdX"}],
        "baselines": {"copy": dict.fromkeys([*REGIONS, "ood"], 12.5)},
    }
    if fields.get("kind") != "outside":
        metrics = _make_metrics(*best_validation, rng)
        defaults |= {"param_count": 120_000, "token_count": 5_000_000, "metrics": metrics}
    run_settings = dataclasses.replace(RunSettings.from_flat_dict(settings or {}), seed=seed, data=data)
    return RunRecord(task=task, model=model, settings=run_settings, outcomes=outcomes, **(defaults | fields))


def make_seed_runs(accuracies, **fields):
    """Return one run per seed. `accuracies` maps arguments of `make_fixed_accuracy` to per-seed values."""
    return [
        make_run(
            seed=seed, probability=make_fixed_accuracy(**dict(zip(accuracies, values, strict=True))), **fields
        )
        for seed, values in enumerate(zip(*accuracies.values(), strict=True))
    ]


def make_study(tasks=paper.TASKS, models=paper.MODELS, seed_count=5, data=PAPER_DATA):
    """Return realistic runs: each task and model's accuracy decays around a random gap and length."""
    records = []
    for task in tasks:
        for model in models:
            rng = _make_rng(task, model)
            gap, length = data.test_gap * rng.uniform(0.9, 4), data.max_length * rng.uniform(1.08, 1.5)
            max_probability = rng.uniform(0.6, 0.85) if task == "odd" else 0.997
            best_validation = 100 * max_probability, 0.02
            for seed in range(seed_count):
                midpoints = gap * rng.uniform(0.9, 1.1), length * rng.uniform(0.97, 1.03)
                probability = _make_sigmoid(*midpoints, max_probability)
                records.append(
                    make_run(
                        task, model, seed, probability, data, best_validation=best_validation, tuned=True
                    )
                )
    return records


def make_grid(
    probability,
    control_probability,
    gaps=(0, 4, 16, 64, 256, 1024, 4096),
    lengths=(4, 6, 64, 256),
    paddings=(0, 4, 64),
):
    """Return an evaluation grid with 100 examples per point."""
    index = pd.MultiIndex.from_product([paddings, gaps, lengths], names=["padding", "gap", "length"])
    points = index.to_frame(index=False)
    return points.assign(
        total=100,
        correct=(100 * probability(points)).round().astype(int),
        control_correct=(100 * control_probability(points)).round().astype(int),
    )


def make_diagnosis(unattributed=(), accuracy=100.0, rule=None, notes=(), has_maps=False, **limits):
    """Return a diagnosis on `SMALL_DATA` that detects each cause in `limits`, at that limit.

    The causes in `unattributed` fail at their limit without a verdict. The other causes hold to their caps.
    """
    ranges = {"position": (17, 29), "distance": (4, 16), "length": (6, 24), "stopping": (6, 24)}
    conditions = {"position": "padding", "distance": "gap", "length": "length"}
    findings = {
        "not_learned": Finding(cause="not_learned", is_detected=accuracy < 90, evidence="Evidence on in."),
        "shortcut": Finding(cause="shortcut", is_detected=bool(rule), evidence="Rule evidence.", rule=rule),
    }
    probes = []
    for cause, (trained_max, cap) in ranges.items():
        if accuracy < 90:
            findings[cause] = Finding(cause=cause, is_detected=None, evidence="Not tested.")
            continue
        value, has_failure = limits.get(cause, cap), cause in limits
        high = value + 1 if has_failure else None
        limit = Limit(
            value=value, low=value - 1, high=high, trained_max=trained_max, is_lower_bound=not has_failure
        )
        is_detected = None if cause in unattributed else has_failure
        evidence = f"Evidence on {cause}."
        findings[cause] = Finding(cause=cause, is_detected=is_detected, evidence=evidence, limit=limit)
        if condition := conditions.get(cause):
            counts = [(condition, x, 62 if x <= value else 9) for x in {trained_max, value, high or cap, cap}]
            probes += [
                Probe(condition=name, value=x, metric="exact", correct_count=count, total_count=64)
                for name, x, count in [*counts, (f"{condition}_control", cap, 60)]
            ]
    identity = [[100 * (column == row + 3) for column in range(10)] for row in range(4)]
    solved_map = DependencyMap(
        cause=None,
        prompt="xy1abc1pq2",
        completion="abc2",
        predicted="abc2",
        prompt_indices=list(range(10)),
        measured=identity,
        expected=identity,
    )
    failed_fields = {"cause": "length", "predicted": "ac2", "measured": [identity[row] for row in (0, 2, 3)]}
    return Diagnosis(
        caps=Caps(gap=16, padding=16, length=24),
        accuracy=accuracy,
        chance=0.3,
        threshold=accuracy - 10,
        findings=[findings[cause] for cause in CAUSES],
        probes=probes,
        dependency_maps=[solved_map, solved_map.model_copy(update=failed_fields)] if has_maps else [],
        notes=list(notes),
    )


def mark_nonfinite(record, query):
    """Return `record` with the test examples that match `query` marked as having non-finite logits."""
    is_marked = record.outcomes.eval(query).astype(int)
    outcomes = record.outcomes.assign(
        nonfinite=is_marked, correct=record.outcomes["correct"] * (1 - is_marked)
    )
    return dataclasses.replace(record, outcomes=outcomes)


def _make_rng(*seed_parts):
    return np.random.default_rng(zlib.crc32(repr(seed_parts).encode()))


def _list_allowed_lengths(task, min_length, max_length):
    lengths = range(min_length, max_length + 1)
    if task in ("pal", "dyck"):
        return [length for length in lengths if length % 2]
    if task == "period":
        return [length for length in lengths if any(length % period == 0 for period in range(2, length))]
    return list(lengths)


def _make_examples(task, data):
    rng, region_size, frames = _make_rng(task, data), data.test_size // 4, []
    for region in REGIONS:
        gap_range, length_range = (data.min_gap, data.max_gap), (data.min_length, data.max_length)
        if region in ("gap", "both"):
            gap_range = data.max_gap + 1, data.test_gap
        if region in ("length", "both"):
            length_range = data.max_length + 1, data.test_length
        columns = {
            "region": region,
            "padding": rng.integers(data.min_padding, data.max_padding + 1, region_size),
            "gap": rng.integers(gap_range[0], gap_range[1] + 1, region_size),
            "length": rng.choice(_list_allowed_lengths(task, *length_range), region_size),
        }
        frames.append(pd.DataFrame(columns))
    examples = pd.concat(frames, ignore_index=True)
    return examples.assign(id=examples.index, completion_length=examples["length"] + 1)


def _make_metrics(final_accuracy, final_loss, rng):
    progress = np.linspace(0.1, 1, 10)
    return pd.DataFrame(
        {
            "step": 2000 * progress,
            "train_loss": 2 + 2 * (1 - progress) ** 3,
            "validation_accuracy": final_accuracy * (1 - (1 - progress) ** rng.uniform(2, 6)),
            "validation_loss": final_loss + 3 * (1 - progress) ** 4,
        }
    )


def _make_sigmoid(gap, length, max_probability):
    """Return a probability function that decays to half of `max_probability` at `gap` or at `length`."""

    def compute_decay(values, midpoint, scale):
        return 1 / (1 + np.exp(np.minimum((values - midpoint) / scale, 50)))

    return lambda examples: (
        max_probability
        * compute_decay(examples["gap"], gap, gap / 12)
        * compute_decay(examples["length"], length, length / 30)
    )
