"""Tests of the grid of causes, the next commands and their remedies, and the comparison with a baseline."""

import dataclasses
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from etils import epath
from scipy import stats
from synthetic_runs import SMALL_DATA, make_diagnosis, make_fixed_accuracy, make_run, make_seed_runs

from ltd_jax.cli import overrides
from ltd_jax.cli.parser import create_parser
from ltd_jax.config import parsing
from ltd_jax.diagnosis.caps import get_full_caps
from ltd_jax.report import paper
from ltd_jax.report.content import remedies
from ltd_jax.report.content.baseline import build_baseline_comparison, list_mismatches
from ltd_jax.report.content.cause_grid import build_first_screen
from ltd_jax.report.content.elements import Chart, Command, Section, Table
from ltd_jax.report.content.model_table import build_model_table
from ltd_jax.report.content.next_steps import suggest_next_step
from ltd_jax.report.content.sections import build_page
from ltd_jax.report.results import Results
from ltd_jax.report.statistics.comparisons import group_comparisons
from ltd_jax.report.statistics.differences import compare_groups, estimate_required_seed_count
from ltd_jax.report.statistics.seed_groups import AccuracySample
from ltd_jax.workdir import layout
from ltd_jax.workdir.diagnosis import CAUSES, Probe
from ltd_jax.workdir.records import read_runs
from ltd_jax.workdir.resources import Resources

ANALYSIS_DIRECTORY = Path(__file__).parent.parent / "analysis"
HOLDING_NOTES = ["prompt ≥ 29 (1.7×)", "gap ≥ 16 (4×)"]


def make_groups(records):
    (comparison,) = group_comparisons(records)
    return comparison.seed_groups


def make_diagnosed_runs(*diagnoses, **fields):
    return [make_run(seed=seed, diagnosis=diagnosis, **fields) for seed, diagnosis in enumerate(diagnoses)]


def get_cell_lines(records):
    cell = build_first_screen(make_groups(records))[0].rows[0][1]
    return [*(badge.text for badge in cell.badges), *cell.notes]


def make_stored_run(workdir, **fields):
    run_directory = epath.Path(workdir, "runs", "run")
    run_directory.mkdir(parents=True, exist_ok=True)
    (run_directory / layout.WEIGHTS_FILE).touch()
    return make_run(run_directory=run_directory, **fields)


def list_commands(records):
    elements = build_first_screen(make_groups(records))
    return [shlex.split(element.line) for element in elements if isinstance(element, Command)]


def parse_command(command):
    """Parse `command` as the CLI does. Returns its flags, and its config if it has one."""
    program, *arguments = shlex.split(command.line)
    assert program == "ltd-jax"
    flags, unknown = create_parser().parse_known_args(["run"] * arguments[0].startswith("-") + arguments)
    if not getattr(flags, "config", None):
        assert not unknown
        return flags, None
    config = overrides.build_config(flags.config, overrides.parse_overrides(unknown))
    parsing.parse_config(config)
    return flags, config


@pytest.mark.parametrize(
    ("diagnoses", "expected"),
    [
        ([{}], ["no cause found", *HOLDING_NOTES, "length ≥ 24 (4×)"]),
        ([{"distance": 10, "length": 9}], ["distance 10 (2.5×)", "length 9 (1.5×)", HOLDING_NOTES[0]]),
        ([{"stopping": 6}], ["stopping 6 (1×)", *HOLDING_NOTES]),
        ([{"length": 9}] * 2, ["length 9 (1.5×)", *HOLDING_NOTES]),
        ([{"length": 9}, {"length": 6}, {}], ["length 6–9 (1–1.5×), 2/3 seeds", *HOLDING_NOTES]),
        (
            [{"length": 9, "stopping": 9, "unattributed": ["length", "stopping"]}],
            ["unattributed: length 9 (1.5×)", *HOLDING_NOTES],
        ),
        (
            [{"length": 6, "unattributed": ["distance"]}],
            ["length 6 (1×)", HOLDING_NOTES[0], "not tested: distance"],
        ),
        ([{"accuracy": 0}], ["not_learned 0.0% (chance 0.3%)"]),
        ([{"accuracy": 89.99, "rule": "copy"}], ["not_learned 89.9% (chance 0.3%)", "shortcut “copy”"]),
        (
            [{"accuracy": 40}, {"length": 6}, None],
            [
                "not_learned 40.0% (chance 0.3%), 1/3 seeds",
                "length 6 (1×), 1/3 seeds",
                *(f"{note}, 1/3 seeds" for note in HOLDING_NOTES),
                "no diagnosis of 1 seed",
            ],
        ),
        ([None], ["no diagnosis", "in 100.0, gap 100.0, length 0.0"]),
    ],
)
def test_grid_cell(diagnoses, expected):
    records = make_diagnosed_runs(
        *(None if fields is None else make_diagnosis(**fields) for fields in diagnoses)
    )
    assert get_cell_lines(records) == expected


def test_grid_cell_reports_padding_failure_that_is_not_position():
    diagnosis = make_diagnosis()
    probe = Probe(condition="padding", value=30, metric="exact", correct_count=3, total_count=64)
    records = make_diagnosed_runs(diagnosis.model_copy(update={"probes": [*diagnosis.probes, probe]}))
    assert "long padding itself fails" in get_cell_lines(records)


def test_not_learned_needs_no_diagnosis():
    data = dataclasses.replace(SMALL_DATA, alphabet_size=2, min_length=3, max_length=3)
    record = make_run(probability=make_fixed_accuracy(in_=40), data=data)
    assert get_cell_lines([record]) == ["not_learned 40.0% (chance 12.5%)"]


def test_model_sentence_names_tasks_and_counts_runs():
    records = [
        *make_diagnosed_runs(make_diagnosis(length=9), make_diagnosis(accuracy=20)),
        make_run("rev", diagnosis=make_diagnosis(length=6, distance=8)),
    ]
    (sentence,) = build_first_screen(make_groups(records))[1]
    assert sentence.predicate == (
        "fails in distribution (base, 1 of 2 runs), on distant targets (past 2×, rev) and on long targets "
        "(past 1–1.5×, both tasks, 2 of 3 runs); holds to gap 16, the largest tried (base, 1 of 2 runs)."
    )


def test_terminal_and_notebook_show_grid_sentence_notes_and_next_step():
    diagnoses = {
        "base": make_diagnosis(length=9, notes=["Prompted with 5 examples."]),
        "rev": make_diagnosis(length=6, distance=8, notes=["Prompted with 5 examples."]),
        "odd": make_diagnosis(accuracy=35),
    }
    results = Results([make_run(task, diagnosis=diagnosis) for task, diagnosis in diagnoses.items()])
    for output in " ".join(str(results).split()), results._repr_html_():
        assert output.index("distance 8 (2×)") < output.index("Exact match")
        assert "on 3 tasks: not_learned on 1, distance on 1 (2×), length on 2 (1–1.5×)." in output
        assert output.count("lstm: Prompted with 5 examples.") == 1 and output.count("Next, for") == 3


def test_diagnose_command_is_quoted_and_needs_weights(tmp_path, monkeypatch):
    workdir = tmp_path / "-my runs; $(x) 'a'"
    assert list_commands([make_stored_run(workdir)]) == [["ltd-jax", "diagnose", str(workdir)]]
    assert list_commands([make_run(run_directory=epath.Path(tmp_path))]) == []
    monkeypatch.chdir(tmp_path)
    record = make_stored_run(workdir, model="Net", model_source="user", diagnosis=make_diagnosis(length=6))
    assert list_commands([record]) == [["ltd-jax", "diagnose", f"./{workdir.name}", "--model=FILE.py:Net"]]


def test_command_past_the_default_caps_raises_them(tmp_path):
    caps = get_full_caps(SMALL_DATA)
    for gap, expected in (caps.gap - 1, []), (caps.gap, ["--max-gap=2048", "--max-padding=2048"]):
        diagnosis = make_diagnosis(length=6).model_copy(update={"caps": caps.model_copy(update={"gap": gap})})
        assert list_commands([make_stored_run(tmp_path, diagnosis=diagnosis)])[0][3:] == expected


@pytest.mark.parametrize("cause", CAUSES)
def test_cause_without_remedy_gets_a_valid_command(tmp_path, cause):
    diagnosis = (
        make_diagnosis(accuracy=50, rule="copy") if cause in CAUSES[:2] else make_diagnosis(**{cause: 20})
    )
    fields, finding = {"task": "period", "diagnosis": diagnosis}, diagnosis.get_finding(cause)
    record = make_stored_run(tmp_path / "a b", **fields)
    flags, _ = parse_command(suggest_next_step(record, finding))
    assert (flags.command, flags.run) == ("evaluate", str(record.run_directory))
    if finding.limit:
        axis, limit = {"position": ("paddings", 7), "distance": ("gaps", 20)}.get(cause, ("lengths", 20))
        values = overrides.parse_grid_axis(axis, getattr(flags, axis))
        assert min(values) <= limit < max(values)
    flags, config = parse_command(suggest_next_step(make_run(kind="outside", **fields), finding))
    assert (flags.command, config.task) == ("diagnose", "period")
    assert (config.data.max_gap, config.data.max_length) < (SMALL_DATA.max_gap, SMALL_DATA.max_length)


def test_pointer_remedy_matches_committed_results():
    table = Results(read_runs(epath.Path(ANALYSIS_DIRECTORY / "results/generalise"))).table
    for cause, region in ("distance", "gap"), ("length", "length"):
        accuracy = table.pivot(index="task", columns="model", values=region).round(1)
        pointer, best = accuracy["pointer"], accuracy[list(paper.MODELS)].max(axis=1)
        expected = {
            task: (pointer[task], best[task]) for task in paper.TASKS if pointer[task] >= best[task] + 10
        }
        assert remedies.POINTER_RESULTS[cause] == expected
    finding = make_diagnosis(length=6).get_finding("length")
    _, config = parse_command(suggest_next_step(make_run("rev"), finding))
    assert (config.task, config.model.name, config.tuned) == ("rev", "pointer", "generalise")
    for record in make_run("sort"), make_run("rev", "pointer"), make_run("rev", kind="outside"):
        assert "pointer scores" not in suggest_next_step(record, finding).text


@pytest.mark.parametrize(("task", "model"), remedies.RECIPE_REMEDIES)
def test_recipe_remedy_matches_committed_trials(task, model):
    remedy, finding = remedies.RECIPE_REMEDIES[task, model], make_diagnosis(accuracy=5).findings[0]
    trials = pd.read_csv(ANALYSIS_DIRECTORY / "recipes.csv")
    trials = trials.query("task == @task and model == @model and `train.steps` == 1600")
    has_remedy = (trials[list(remedy.settings)] == pd.Series(remedy.settings)).all(axis=1)
    before = trials.loc[trials[remedy.key] == remedy.old_value, "validation_accuracy"].max()
    after = trials.loc[has_remedy, "validation_accuracy"].item()
    assert remedy.accuracies == (before, after) and after >= before + 10

    record = make_run(task, model, seed=3, settings={"train.steps": 77, "model.width": 24})
    _, config = parse_command(suggest_next_step(record, finding))
    assert (config.train.steps, config.model.width, config.data.max_length, config.seed) == (77, 24, 6, 3)
    assert {key: config[key] for key in remedy.settings} == remedy.settings
    assert (
        "raised" not in suggest_next_step(make_run(task, model, settings=dict(remedy.settings)), finding).text
    )


def collect_text(elements):
    """Return the prose of `elements`: everything but filenames and the values of CSV files."""
    texts = []
    for element in elements:
        match element:
            case Section():
                texts += [element.title, collect_text(element.elements)]
            case Table():
                texts += [element.title, element.caption, repr(element.rows)]
            case Chart():
                texts += [element.title, element.caption, *element.legend]
            case _:
                texts.append(repr(element))
    return " ".join(texts)


def get_page_text(records):
    page = build_page(group_comparisons(records))
    return collect_text([*page.parts[0].summary, *page.parts[0].sections]) + " paper" * page.cites_paper


def test_external_model_is_never_said_to_be_trained():
    records = [make_run(model="llm", kind="outside", diagnosis=make_diagnosis(length=6, distance=5))]
    assert "as in training" in get_page_text([make_run()])
    for text in get_page_text(records), str(Results(records)):
        assert not re.findall(r"(?i).{20}train(?!_size).{20}", text)


def test_paper_is_cited_only_in_a_study_of_its_tasks_and_models():
    assert "nine claims" in get_page_text([make_run()])
    for fields in {"task": "mine"}, {"model": "Net", "model_source": "user"}:
        assert not re.findall(
            r"paper|Table 1|Appendix|Figure \d", get_page_text([make_run(), make_run(**fields)])
        )


def test_first_screen_does_not_depend_on_test_ranges():
    def describe(**ranges):
        record = make_run(
            data=dataclasses.replace(SMALL_DATA, **ranges), diagnosis=make_diagnosis(length=6, distance=9)
        )
        return collect_text(build_first_screen(make_groups([record])))

    assert describe(test_gap=12, test_length=10) == describe(test_gap=200, test_length=7)


@pytest.mark.parametrize(
    ("accuracies", "baseline_accuracies", "verdict", "seed_count"),
    [
        ([80, 82, 84], [60, 64, 62], "better", None),
        ([60, 64, 62], [80, 82, 84], "worse", None),
        ([100, 100, 100], [100, 100, 100], "tied", None),
        ([50, 50, 50], [50, 50, 50], "open", None),
        ([60, 70, 80], [59, 70, 80], "open", 101),
        ([90], [10, 12, 14], "open", 3),
        ([90, 91], [10, 12], "open", 3),
    ],
)
def test_difference_verdict(accuracies, baseline_accuracies, verdict, seed_count):
    records = make_seed_runs({"in_": accuracies}, model="a") + make_seed_runs(
        {"in_": baseline_accuracies}, model="b"
    )
    difference = compare_groups(*make_groups(records), "in")
    assert (difference.verdict, difference.required_seed_count) == (verdict, seed_count)
    assert difference.interval.estimate == pytest.approx(np.mean(accuracies) - np.mean(baseline_accuracies))


def test_external_model_is_compared_as_a_constant():
    records = make_seed_runs({"in_": [60, 64, 70]}) + make_seed_runs(
        {"in_": [90]}, model="llm", kind="outside"
    )
    difference = compare_groups(*make_groups(records), "in")
    expected = stats.ttest_1samp(np.array([60, 64, 70]) - 90, 0).confidence_interval()
    assert difference.verdict == "worse"
    assert (difference.interval.low, difference.interval.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("first", "second"), [([60, 70, 80], [50, 58, 66]), ([50, 70, 90], [54, 55, 56])])
def test_required_seed_count_settles_four_simulated_comparisons_in_five(first, second):
    samples = np.array(first, float), np.array(second, float)
    seed_count = estimate_required_seed_count(*(AccuracySample(sample, 500) for sample in samples))
    rng = np.random.default_rng(0)

    def simulate_power(count):
        draws = (rng.normal(sample.mean(), sample.std(ddof=1), (20_000, count)) for sample in samples)
        return np.mean(stats.ttest_ind(*draws, axis=1, equal_var=False).confidence_interval().low > 0)

    assert simulate_power(seed_count - 1) < 0.805 and simulate_power(seed_count) > 0.79


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"token_count": 5_010_000}, {}),
        ({"settings": {"train.steps": 10_000}}, {"budget": "1.28M against 2.56M training strings"}),
        ({"token_count": 2_000_000}, {"budget": "2M against 5M tokens"}),
        ({"settings": {"model.layers": 3}}, {"depth": "3 against 2 layers"}),
        ({"param_count": 120_001}, {"parameter count": "120,001 against 120,000 parameters"}),
    ],
)
def test_baseline_mismatches(fields, expected):
    baseline, group = make_groups([make_run(), make_run(model="mamba", **fields)])
    assert list_mismatches(group, baseline) == expected


def test_baseline_comparison_in_terminal():
    records = [
        *make_seed_runs({"gap": [30, 33, 36]}),
        *make_seed_runs({"gap": [90, 93, 96]}, model="mamba", settings={"model.layers": 3}),
        make_run("rev", "mamba", settings={"model.layers": 3}),
    ]
    text = " ".join(str(Results(records, baseline="lstm")).split())
    assert (
        "mamba against lstm: in distribution, tied; out of distribution, better. Not matched: depth." in text
    )
    assert "+60.0" in text and "53.2 to 66.8" in text and "lstm has no run on rev" in text
    assert "no other model" in build_baseline_comparison(make_groups([make_run()]), "lstm")[0]


def test_model_table():
    records = [
        make_run(
            seed=seed, resources=Resources(tokens_per_second=rate, state_size=192, state_size_per_token=0)
        )
        for seed, rate in enumerate([41_234.5, 60_000.0])
    ]
    table = build_model_table(make_groups([*records, make_run(model="llm", kind="outside")]))
    assert [[cell.text for cell in row] for row in table.rows] == [
        ["lstm", "untuned", "2", "120k", "192", "0", "5M", "41.2k–60k"],
        ["llm", "outside", *"------"],
    ]
