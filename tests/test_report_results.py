"""Tests of run grouping, results.csv, the frames of `Results` and its terminal table."""

import dataclasses
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from etils import epath
from synthetic_runs import (
    PAPER_DATA,
    SMALL_DATA,
    make_cutoff,
    make_diagnosis,
    make_fixed_accuracy,
    make_grid,
    make_run,
    make_seed_runs,
    make_study,
    mark_nonfinite,
)

from ltd_jax.errors import UserError
from ltd_jax.report.content import tables
from ltd_jax.report.rendering.latex import render_tabular
from ltd_jax.report.results import Results, write_diagnosis_table, write_results
from ltd_jax.report.statistics.comparisons import group_comparisons
from ltd_jax.report.statistics.marks import TRIVIAL_MARK
from ltd_jax.report.trivial_rules import find_matching_trivial_rule


def count_seeds_by_model(records):
    return Results(records).table.set_index("model")["seeds"].to_dict()


def find_row(text, *prefix):
    """Return the words of the first line of `text` that starts with the words `prefix`."""
    return next(line.split() for line in text.splitlines() if line.split()[: len(prefix)] == list(prefix))


def test_results_csv(tmp_path):
    records = [
        make_run(probability=make_fixed_accuracy(in_=98, gap=60, length=30), status="diverged"),
        make_run(model="llm", kind="outside"),
        make_run(variant="model.width=64"),
    ]
    write_results(records, tmp_path / "results.csv")
    lines = (tmp_path / "results.csv").read_text().splitlines()
    assert lines[:6] == [
        "task,model,seed,region,correct,total,accuracy,parameters,status,tokens",
        "base,lstm,0,in,490,500,98.0,120000,diverged,5000000",
        "base,lstm,0,gap,300,500,60.0,120000,diverged,5000000",
        "base,lstm,0,length,150,500,30.0,120000,diverged,5000000",
        "base,lstm,0,both,0,500,0.0,120000,diverged,5000000",
        "base,lstm,0,ood,450,1500,30.0,120000,diverged,5000000",
    ]
    assert lines[6].startswith("base,lstm (model.width=64),0,in,")
    assert lines[11] == "base,llm,0,in,500,500,100.0,,finished,"
    write_results(records[::-1], tmp_path / "reversed.csv")
    assert (tmp_path / "reversed.csv").read_text().splitlines() == lines


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", " =x"])
def test_csv_escapes_spreadsheet_formulas(tmp_path, name):
    write_results([make_run(task=name, model=name, status=name)], tmp_path / "results.csv")
    first_row = pd.read_csv(tmp_path / "results.csv").iloc[0]
    assert set(first_row[["task", "model", "status"]]) == {f"'{name}"}


def test_diagnosis_csv(tmp_path):
    diagnosis = make_diagnosis(length=9, distance=10, unattributed=["distance"])
    write_diagnosis_table([make_run(seed=1), make_run(diagnosis=diagnosis)], tmp_path / "diagnosis.csv")
    lines = (tmp_path / "diagnosis.csv").read_text().splitlines()
    assert lines[0] == (
        "task,model,seed,cause,detected,limit,variant,limit_low,limit_high,trained_max,multiple,"
        "is_lower_bound,evidence"
    )
    assert lines[1] == "base,lstm,0,not_learned,false,,,,,,,,Evidence on in."
    assert lines[3:6] == [
        "base,lstm,0,position,false,29,,28,,17,1.71,true,Evidence on position.",
        "base,lstm,0,distance,,10,,9,11,4,2.5,false,Evidence on distance.",
        "base,lstm,0,length,true,9,,8,10,6,1.5,false,Evidence on length.",
    ]
    assert len(lines) == 13 and lines[-1] == "base,lstm,1,stopping,,,,,,,,,"
    for records in [], [make_run()]:
        write_diagnosis_table(records, tmp_path / "diagnosis.csv")
        assert pd.read_csv(tmp_path / "diagnosis.csv")["detected"].isna().sum() == 6 * len(records)


def test_unknown_baseline_lists_the_choices():
    with pytest.raises(UserError, match=r"Unknown baseline 'gru'. Choose one of: lstm; mamba\."):
        Results([make_run(), make_run(model="mamba")], baseline="gru")


def test_results_frames():
    results = Results(make_seed_runs({"gap": [40, 60]}))
    assert results.runs[["seed", "in", "gap"]].to_numpy().tolist() == [[0, 100, 40], [1, 100, 60]]
    assert results.table[["seeds", "gap"]].to_numpy().tolist() == [[2, 50]]
    assert results.examples.query("region == 'gap'").groupby("seed")["correct"].sum().tolist() == [200, 300]


def test_results_without_runs(tmp_path):
    write_results([], tmp_path / "results.csv")
    results = Results([])
    assert pd.read_csv(tmp_path / "results.csv").empty
    assert results.runs.empty and results.table.empty and results.examples.empty
    assert "No run" in str(results)


def test_duplicate_run_counts_once_and_keeps_its_grid():
    run_with_grid = make_run(grid=make_grid(make_cutoff(), make_cutoff()))
    assert count_seeds_by_model([make_run(), run_with_grid, make_run(seed=1)]) == {"lstm": 2}
    assert group_comparisons([make_run(), run_with_grid])[0].seed_groups[0].records == (run_with_grid,)


def test_same_seed_with_different_outcomes_is_labeled_as_repeat():
    records = [make_run(), make_run(probability=make_fixed_accuracy(gap=3))]
    assert count_seeds_by_model(records) == {"lstm (repeat=1)": 1, "lstm (repeat=2)": 1}


@pytest.mark.parametrize(
    ("overrides", "label"),
    [
        ({"settings": {"train.learning_rate": 0.1}}, "lstm (train.learning_rate=0.1)"),
        ({"settings": {"model.options.heads": 2}}, "lstm (model.options.heads=2)"),
        ({"model_source": "0123456789abcdef"}, "lstm (model_source=01234567)"),
        ({"data": dataclasses.replace(SMALL_DATA, min_length=3)}, "lstm (data.min_length=3)"),
        ({"data_checksum": "zz"}, "lstm (data_checksum=zz)"),
    ],
)
def test_runs_with_different_settings_get_distinct_labels(overrides, label):
    seed_counts = count_seeds_by_model([make_run(seed=0), make_run(seed=1), make_run(seed=2, **overrides)])
    assert seed_counts.pop(label) == 1
    assert list(seed_counts.values()) == [2]


def test_disambiguated_label_does_not_collide_with_sweep_variant():
    wide_settings = {"model.width": 64}
    sweep_run = make_run(seed=2, variant="model.width=64", settings=wide_settings | {"train.steps": 5})
    records = [make_run(), make_run(seed=1, settings=wide_settings), sweep_run]
    assert list(count_seeds_by_model(records).values()) == [1, 1, 1]


def test_settings_tuned_per_task_keep_one_label():
    records = [make_run("base"), make_run("rev", settings={"train.learning_rate": 0.1})]
    assert set(Results(records).runs["model"]) == {"lstm"}


def make_run_in_workdir(workdir, task, settings, **fields):
    return make_run(task, settings=settings, run_directory=epath.Path(workdir, "runs", task), **fields)


@pytest.mark.parametrize(
    ("key", "value", "workdir", "tuned"),
    [
        ("train.steps", 5, "first", False),
        ("train.steps", 5, "second", True),
        ("train.loss", "completion", "second", False),
        ("train.learning_rate", 0.1, "second", False),
        ("model.width", 8, "second", False),
    ],
)
def test_different_settings_on_different_tasks_share_no_label_or_mean(key, value, workdir, tuned):
    results = Results(
        [
            make_run_in_workdir("first", "base", {}, tuned=tuned),
            make_run_in_workdir(workdir, "rev", {key: value}, tuned=tuned),
        ]
    )
    default = results.records[0].settings.to_flat_dict()[key]
    assert results.runs["model"].tolist() == [f"lstm ({key}={default})", f"lstm ({key}={value})"]
    assert not [line for line in str(results).splitlines() if line.startswith("mean")]


def test_settings_tuned_per_task_keep_one_label_across_workdirs():
    settings = {"base": {}, "rev": {"train.learning_rate": 0.1}}
    workdir_per_task = [
        make_run_in_workdir(task, task, values, tuned=True) for task, values in settings.items()
    ]
    workdir_per_seed = [
        make_run_in_workdir(f"seed{seed}", task, values, seed=seed)
        for task, values in settings.items()
        for seed in (0, 1)
    ]
    for records in workdir_per_task, workdir_per_seed:
        assert set(Results(records).runs["model"]) == {"lstm"}


ODD_BASELINES = {"copy": {"in": 35.6}, "letters seen once": {"in": 86.8}, "first half": {"in": 0.3}}


@pytest.mark.parametrize(
    ("accuracy", "example_count", "baselines", "expected"),
    [
        (35.6, 2500, ODD_BASELINES, "copy"),
        (33.1, 2500, ODD_BASELINES, "copy"),
        (39.0, 2500, ODD_BASELINES, None),
        (39.0, 100, ODD_BASELINES, "copy"),
        (50.0, 10, ODD_BASELINES, None),
        (31.0, 2500, ODD_BASELINES, None),
        (86.0, 2500, ODD_BASELINES, "letters seen once"),
        (0.3, 2500, ODD_BASELINES, None),
        (0.0, 10, ODD_BASELINES, None),
        (100.0, 100, {"letters seen once": {"in": 99.0}}, None),
        (99.0, 100, {"copy": {"in": 100.0, "ood": 100.0}}, None),
        (35.6, 2500, {"copy": {"in": 100.0, "ood": 100.0}, "letters seen once": {"in": 35.6}}, None),
        (83.0, 100, {"copy": {"in": 83.0}, "letters seen once": {"in": 100.0, "ood": 97.0}}, "copy"),
        (35.6, 2500, {}, None),
    ],
)
def test_trivial_rule_match(accuracy, example_count, baselines, expected):
    data = dataclasses.replace(SMALL_DATA, test_size=4 * example_count)
    record = make_run("odd", probability=make_fixed_accuracy(in_=accuracy), data=data, baselines=baselines)
    assert find_matching_trivial_rule(record) == expected


def test_trivial_rule_match_has_its_stated_error_rates():
    rng, record = np.random.default_rng(0), make_run("odd", baselines=ODD_BASELINES)

    def get_match_rate(probability):
        samples = (
            pd.DataFrame({"region": "in", "correct": rng.random(2500) < probability}) for _ in range(100)
        )
        records = (dataclasses.replace(record, outcomes=outcomes) for outcomes in samples)
        return np.mean([find_matching_trivial_rule(sampled_run) == "copy" for sampled_run in records])

    assert get_match_rate(0.356) >= 0.94 and get_match_rate(0.40) <= 0.05


def test_trivial_rule_match_is_marked_and_named():
    results = Results(make_seed_runs({"in_": [35.6, 60]}, task="odd", baselines=ODD_BASELINES))
    assert find_row(str(results), "odd", "lstm‡")[3] == "47.8"
    for output in " ".join(str(results).split()), results._repr_html_():
        assert "“copy” scores 35.6 on odd (lstm in 1 of 2 seeds)" in output and "diverged" not in output
    assert results.runs["trivial_rule"].tolist() == ["copy", ""] and results.table["trivial"].tolist() == [1]

    groups = group_comparisons(results.records)[0].seed_groups
    for table in tables.build_table1(groups), tables.build_region_table(groups):
        assert r"47.8 $\pm$ 17.3\ddag{}" in render_tabular(table)
        assert any("matches “copy”" in cell.notes for cell in table.rows[0])
    confounds = tables.build_confound_table(groups)
    assert confounds.rows[0][1].text == f"lstm{TRIVIAL_MARK}" and confounds.values["model"][0] == "lstm"


def test_region_with_nonfinite_logits_has_no_accuracy(tmp_path):
    records = [mark_nonfinite(make_run(probability=make_cutoff()), "gap > 10"), make_run(seed=1)]
    write_results(records, tmp_path / "results.csv")
    first_seed = pd.read_csv(tmp_path / "results.csv").query("seed == 0").set_index("region")
    assert first_seed["accuracy"].dropna().to_dict() == {"in": 100, "length": 100}
    assert first_seed.loc[["gap", "both", "ood"], "total"].tolist() == [0, 0, 0]
    results = Results(records)
    assert results.table[["gap", "both", "ood"]].isna().all(axis=None)
    assert results.examples.query("seed == 0 and gap > 10")["correct"].isna().all()
    assert find_row(str(results), "base", "lstm§")[3:5] == ["100.0", "n/a§"] and "non-finite logits" in str(
        results
    )


def test_terminal_table_includes_paper_accuracy():
    records = make_study(("base", "dyck"), seed_count=1)
    records[0] = make_run(probability=make_cutoff(length=16), data=PAPER_DATA, status="diverged")
    results = Results(records)
    text = str(results)
    assert max(map(len, text.splitlines())) <= 110
    expected_models = ["lstm", "lstm_attention", "transformer", "transformer_nope", "mamba"]
    assert find_row(text, "task")[1:] == expected_models
    assert find_row(text, "base", "lstm†")[3:6] == [f"{results.runs['in'][0]:.1f}", "(98.29)", "0.0"]
    assert find_row(text, "mean", "lstm†") and "valid ood" in text


def test_paper_accuracy_requires_paper_model_and_data():
    for record in (
        make_run(),
        make_run(data=PAPER_DATA, kind="outside"),
        make_run(data=PAPER_DATA, model_source="abc"),
    ):
        assert "98.29" not in str(Results([record]))


def test_terminal_table_wraps_many_variants():
    text = str(Results([make_run(variant=f"model.width={width}") for width in range(8, 200, 16)]))
    assert max(map(len, text.splitlines())) <= 110
    grid = text.partition("Exact match")[0]
    assert re.findall(r"width=(\d+)", grid) == [str(width) for width in range(8, 200, 16)] * 2


def test_best_trial_is_selected_by_validation_metrics():
    scores_by_trial = {1: ((99, 0.2), 100), 2: ((99, 0.1), 10), 3: ((98, 0.01), 100)}
    trials = [
        make_run(
            kind="trial",
            variant=f"trial={number}",
            best_validation=validation,
            probability=make_fixed_accuracy(length=length),
        )
        for number, (validation, length) in scores_by_trial.items()
    ]
    assert find_row(str(Results(trials)), "base", "lstm")[2] == "trial=2"


def test_user_supplied_names_are_escaped_in_terminal_and_notebook():
    results = Results([make_run(task="\x1b[2J\ud800", model="<i>")])
    assert "\x1b" not in str(results) and str(results).encode()
    assert "<i>" not in results._repr_html_() and "&lt;i&gt;" in results._repr_html_()


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"param_count": "many"},
        {"outcomes": make_run().outcomes.drop(columns="gap")},
        {"outcomes": make_run().outcomes.assign(correct="yes")},
        {"outcomes": make_run().outcomes.assign(region="elsewhere")},
        {"grid": pd.DataFrame({"gap": [1]})},
        {"failures": ["text"]},
        {"diagnosis": make_diagnosis(length=-1)},
        {"baselines": {"copy": {"in": "<b>"}}},
        {"settings": dataclasses.replace(make_run().settings, seed="<b>")},
    ],
)
def test_malformed_record_raises_user_error(invalid_fields):
    (field,) = invalid_fields
    stored_key = "parameters" if field == "param_count" else field
    with pytest.raises(UserError, match=f"malformed {stored_key}"):
        str(Results([dataclasses.replace(make_run(), **invalid_fields)]))


def test_report_imports_exclude_slow_modules():
    script = (
        "import sys, ltd_jax.report.results\n"
        "assert not {'jax', 'matplotlib', 'scipy', 'statsmodels'} & set(sys.modules)\n"
        "import ltd_jax.report.page\n"
        "assert not {'jax', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
