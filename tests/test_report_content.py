"""Tests of the report's sentences, curves, heatmaps and tables, on runs with known accuracy."""

import dataclasses
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.proportion import confint_proportions_2indep
from synthetic_runs import (
    PAPER_DATA,
    SMALL_DATA,
    make_cutoff,
    make_diagnosis,
    make_fixed_accuracy,
    make_grid,
    make_run,
    make_seed_runs,
    mark_nonfinite,
)

from ltd_jax.report.content import heatmaps, sentences, tables
from ltd_jax.report.content.baseline import build_baseline_comparison
from ltd_jax.report.content.cause_grid import build_first_screen
from ltd_jax.report.content.elements import Table
from ltd_jax.report.content.failed_examples import select_failed_examples
from ltd_jax.report.content.line_charts import LineChartBuilder
from ltd_jax.report.content.palette import Palette
from ltd_jax.report.formatting import escape_unprintable
from ltd_jax.report.rendering.figures import draw_figure
from ltd_jax.report.rendering.latex import escape_latex, render_tabular
from ltd_jax.report.rendering.manifest import MANIFEST_FILENAME, replace_report_files
from ltd_jax.report.statistics import curves, sweeps
from ltd_jax.report.statistics.comparisons import group_comparisons


def make_groups(*records):
    (comparison,) = group_comparisons(records)
    return comparison.seed_groups + comparison.trials


def make_group(*records):
    (group,) = make_groups(*records)
    return group


def test_nonfinite_logits_give_missing_values():
    group = make_group(
        mark_nonfinite(make_run(probability=make_cutoff(), data=PAPER_DATA), "gap + length > 50")
    )
    curve = curves.compute_isolated_curve(group, "gap")
    assert curve.mean.dropna().to_dict() == dict.fromkeys(range(27), 100)
    accuracy = heatmaps.build_gap_length_chart([group]).panels[0].heatmap.accuracy
    assert np.isnan(accuracy[-1, -1]) and np.nanmin(accuracy) == 100


def test_nonfinite_grid_sentence():
    grid = make_grid(make_cutoff(), make_cutoff(), gaps=[0, 64], lengths=[4], paddings=[0])
    record = make_run(grid=grid.assign(total=[100, 0], nonfinite_position=[-1, 32]))
    sentence = sentences.describe_nonfinite_grid(make_group(record))
    assert "position 32: no accuracy in 1 grid cell" in sentence.predicate


def test_isolated_gap_curve_excludes_unseen_lengths():
    group = make_group(make_run(probability=make_cutoff(length=6)))
    assert (curves.compute_isolated_curve(group, "gap").values == 100).all(axis=None)
    assert (curves.compute_pooled_curve(group, "gap").values < 70).all(axis=None)


def draw_length_panel(record):
    groups = make_groups(record)
    chart = LineChartBuilder(groups, Palette(groups)).build_isolated_chart("length")
    return chart, draw_figure(chart).axes[0]


def test_markers_are_joined_across_lengths_without_examples():
    chart, axes = draw_length_panel(make_run("pal", "lstm_attention", probability=make_cutoff()))
    assert axes.lines[0].get_xydata().tolist() == [[length, 100] for length in (1, 3, 5, 7, 9)]
    assert not axes.collections and "Bars" not in chart.caption
    assert axes.figure.get_figwidth() == 3.25
    assert [text.get_text() for text in axes.figure.legends[0].get_texts()] == ["LSTM + attention"]


def test_point_from_few_examples_is_drawn_with_its_wilson_interval():
    record = make_run(probability=lambda examples: 0.7, data=dataclasses.replace(SMALL_DATA, test_size=600))
    chart, axes = draw_length_panel(record)
    counts = record.outcomes.query("gap <= 4").groupby("length")["correct"].agg(["sum", "size"])
    sparse_counts = counts[counts["size"] < 30]
    assert 0 < len(sparse_counts) < len(counts) and "Bars" in chart.caption
    expected = [
        [(length, 100 * bound) for bound in stats.binomtest(*row).proportion_ci(method="wilson")]
        for length, *row in sparse_counts.itertuples()
    ]
    np.testing.assert_allclose(axes.collections[0].get_segments(), expected)


def test_difference_of_sparse_curves_has_newcombe_interval():
    data = dataclasses.replace(SMALL_DATA, test_size=80)
    records = [make_run(model=model, probability=lambda examples: 0.5, data=data) for model in "ab"]
    curve = curves.subtract_curves(
        *(curves.compute_pooled_curve(group, "gap") for group in make_groups(*records))
    )
    scores = [record.outcomes.query("gap == 2")["correct"] for record in records]
    counts = [count for correct in scores for count in (correct.sum(), len(correct))]
    assert 2 in curve.sparse_x
    np.testing.assert_allclose(
        curve.bounds.loc[2] / 100, confint_proportions_2indep(*counts, method="newcomb")
    )


def test_predicted_curve_recovers_token_error_rate_whatever_follows_the_first_error():
    record = make_run(data=PAPER_DATA)
    lengths = record.outcomes["completion_length"]
    is_wrong = np.random.default_rng(0).random((len(lengths), lengths.max())) < 0.03
    is_wrong &= np.arange(lengths.max()) < lengths.to_numpy()[:, None]
    first_error = np.where(is_wrong.any(axis=1), is_wrong.argmax(axis=1), -1)
    outcomes = record.outcomes.assign(first_error=first_error, correct=(first_error < 0).astype(int))
    teacher_forced, free_running = (
        curves.compute_predicted_length_curve(
            make_group(dataclasses.replace(record, outcomes=outcomes.assign(correct_tokens=correct_tokens)))
        ).mean
        for correct_tokens in (lengths - is_wrong.sum(axis=1), lengths.where(first_error < 0, first_error))
    )
    assert teacher_forced.equals(free_running)
    assert teacher_forced[30] == pytest.approx(100 * 0.97**31, abs=2.5)


def test_first_error_positions_are_one_based():
    record = make_run()
    record.outcomes["first_error"] = np.where(record.outcomes["correct"], -1, 6)
    curve = curves.compute_first_error_curve(make_group(record))
    assert curve.mean.loc[[6, 7, 8]].tolist() == [0, 100, 0]


@pytest.mark.parametrize("data", [SMALL_DATA, PAPER_DATA])
@pytest.mark.parametrize("task", ["base", "pal", "period"])
def test_heatmap_bins_have_50_distinct_examples_and_align_with_training_limits(task, data):
    group = make_group(*(make_run(task, seed=seed, data=data) for seed in range(3)))
    (panel,) = heatmaps.build_gap_length_chart([group]).panels
    heatmap, outcomes = panel.heatmap, group.first_record.outcomes
    counts = np.histogram2d(outcomes["length"], outcomes["gap"], (heatmap.y_edges, heatmap.x_edges))[0]
    assert counts.sum() == data.test_size and counts[counts > 0].min() >= 50
    assert data.max_gap + 0.5 in heatmap.x_edges and (counts > 0).sum() > 8
    is_trained = np.broadcast_to(heatmap.y_edges[1:, None] < data.max_length + 1, counts.shape)
    np.testing.assert_array_equal(heatmap.accuracy, np.where(counts > 0, 100.0 * is_trained, np.nan))


def test_heatmap_is_omitted_for_too_few_examples():
    groups = make_groups(make_run(data=dataclasses.replace(SMALL_DATA, test_size=40)))
    assert not heatmaps.build_gap_length_chart(groups).panels


def test_size_heatmap_selects_variants_by_validation():
    groups = make_groups(
        make_run(variant="a", param_count=1000, probability=make_cutoff(length=6)),
        make_run(variant="b", param_count=9000, probability=make_cutoff(length=7), best_validation=(99, 0.1)),
        make_run(variant="c", param_count=9000, probability=make_cutoff(), best_validation=(99, 0.2)),
    )
    (panel,) = heatmaps.build_size_length_chart(groups, "sizes").panels
    assert panel.heatmap.y_tick_labels == ["1k", "9k"]
    assert (panel.heatmap.accuracy == 100).sum(axis=1).tolist() == [6, 7]


def test_large_sweep_plots_only_best_variant_by_validation():
    groups = make_groups(
        *(
            make_run(variant=f"v={index}", best_validation=(90 - abs(index - 5), 0.1))
            for index in range(sweeps.MAX_PLOTTED_LABELS + 1)
        )
    )
    (group,) = sweeps.select_plotted_groups(groups)
    assert (group.label, group.first_record.variant) == ("lstm", "v=5")


def test_ragged_grid_shows_every_cell_and_joins_only_one_slice():
    probability = make_cutoff(gap=1024)
    grids = [
        make_grid(probability, probability, gaps, [length], [2])
        for gaps, length in (([0, 64, 1024], 4), ([4096], 6))
    ]
    groups = make_groups(make_run(grid=pd.concat(grids)))
    chart = LineChartBuilder(groups, Palette(groups)).build_grid_chart("gap")
    line, _, scatter = chart.panels[0].lines
    assert line.curve.mean.to_dict() == {0: 100, 64: 100, 1024: 100}
    assert scatter.curve.mean.to_dict() == {4096: 0} and scatter.style.is_scatter
    assert chart.caption.startswith("Only at length 4 and padding 2.")
    cells = tables.build_grid_table(groups).values[["length", "gap", "accuracy"]]
    assert cells.to_numpy().tolist() == [[4, 0, 100], [4, 64, 100], [4, 1024, 100], [6, 4096, 0]]


def make_latex_study():
    accuracies = {"lstm": [90, 92, 97], "transformer_nope": [60, 70, 80], "my_模型%": [93, 93, 93]}
    return [
        run
        for task in ("base", "rev")
        for model, values in accuracies.items()
        for run in make_seed_runs({"in_": values}, task=task, model=model, diagnosis=make_diagnosis(length=9))
    ]


def test_latex_has_one_line_per_cell_with_deviation_and_best_in_bold():
    lines = render_tabular(tables.build_table1(make_groups(*make_latex_study()))).splitlines()
    in_cells = [r"\textbf{93.0 $\pm$ 3.6}", r"70.0 $\pm$ 10.0", r"\textbf{93.0 $\pm$ 0.0}"]
    for task in "base", "mean":
        assert next(line for line in lines if line.startswith(task)).split(" & ")[1::2] == in_cells
    assert sum("tabular" in line for line in lines) == 2
    assert any("{LSTM}" in line and "{Transformer (NoPE)}" in line for line in lines)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_latex_compiles(tmp_path):
    groups = make_groups(*make_latex_study())
    elements = [
        *build_first_screen(groups),
        *build_baseline_comparison(groups, "lstm"),
        tables.build_table1(groups),
    ]
    body = "\n".join(render_tabular(element) for element in elements if isinstance(element, Table))
    source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "tables.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "tables.tex"]
    result = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_table1_counts_solved_seeds_and_includes_diverged_run_in_means():
    records = make_seed_runs({"in_": [100, 90, 20]}, data=PAPER_DATA) + [
        make_run("rev", probability=make_fixed_accuracy(), data=PAPER_DATA)
    ]
    records[2] = dataclasses.replace(records[2], status="diverged")
    table = tables.build_table1(make_groups(*records))
    base, rev, mean = (row[1] for row in table.rows)
    assert base.text == "70.0†" and {"2/3 solve", "paper 98.29"} <= set(base.notes)
    assert rev.text == "100.0" and "one seed" in rev.notes
    assert mean.text == "85.0†"
    assert table.values[["diverged", "in solved"]].to_numpy().tolist() == [[1, 2], [0, 1]]


@pytest.mark.parametrize(
    "build_table",
    [tables.build_hyperparameter_table, tables.build_best_trial_table, tables.build_trial_table],
)
def test_hyperparameter_tables_show_optimizer_curriculum_and_early_stopping(build_table):
    settings = {"train.optimizer": "soap", "train.curriculum_fraction": 0.5, "train.early_stopping": True}
    table = build_table(make_groups(make_run(settings=settings)))
    text_by_column = {column: cell.text for column, cell in zip(table.columns, table.rows[0], strict=True)}
    expected_texts = {"optimizer": "soap", "curriculum fraction": "0.5", "early stopping": "true"}
    assert expected_texts.items() <= text_by_column.items()
    assert table.values.loc[0, list(settings)].to_dict() == settings


@pytest.mark.parametrize(
    ("predicted", "expected_parts"),
    [("abXd2", ("ab", "X", "d2")), ("ab", ("ab", "", "")), ("abcde", ("abcd", "e", ""))],
)
def test_failed_example_is_split_at_first_wrong_token(predicted, expected_parts):
    (example,) = select_failed_examples(
        make_group(make_run(failures=[{"completion": "abcd2", "predicted": predicted}]))
    )
    assert (example.correct_prefix, example.wrong_token, example.suffix) == expected_parts


def test_model_style_is_independent_of_other_models():
    single_model_styles = Palette(make_groups(make_run(model="mamba"))).model_styles
    multi_model_styles = Palette(
        make_groups(*(make_run(model=model) for model in ("Gru", "lstm", "mamba")))
    ).model_styles
    assert single_model_styles["mamba"] == multi_model_styles["mamba"]
    assert len({style.color for style in multi_model_styles.values()}) == len(multi_model_styles)


@given(st.text() | st.text("\\{}$&#^_%~[]*<>\nab"))
def test_escape_latex_leaves_no_special_characters(name):
    escaped = escape_latex(escape_unprintable(name))
    escape_sequences = r"\\[&%$#_{}]|\\(text[a-z]+|d?dag|S|dots)\{\}|\{[\[\]*]\}|\$(-|\\pm|\\geq|\\times)\$"
    assert not set(re.sub(escape_sequences, "", escaped)) & set("\\{}$&#^_%~[]*<>\n")


def test_only_unmodified_stale_report_files_are_deleted(tmp_path):
    replace_report_files(
        tmp_path, {"stale.png": b"1", "edited.tex": b"2", "deleted.csv": b"3", "kept.csv": b"4"}
    )
    (tmp_path / "edited.tex").write_text("edited by the user")
    (tmp_path / "notes.png").write_text("created by the user")
    (tmp_path / "deleted.csv").unlink()
    replace_report_files(tmp_path, {"kept.csv": b"5"})
    assert {path.name for path in tmp_path.iterdir()} == {
        MANIFEST_FILENAME,
        "edited.tex",
        "notes.png",
        "kept.csv",
    }


def test_manifest_cannot_delete_files_outside_its_directory(tmp_path):
    directory, outside_file = tmp_path / "report", tmp_path / "outside"
    replace_report_files(directory, {"a": b"same"})
    outside_file.write_bytes(b"same")
    ((_, digest),) = json.loads((directory / MANIFEST_FILENAME).read_text())
    for manifest in json.dumps([["../outside", digest], [str(outside_file), digest]]), "[3]", "{", "[[1, 2]]":
        (directory / MANIFEST_FILENAME).write_text(manifest)
        replace_report_files(directory, {})
        assert outside_file.exists()
