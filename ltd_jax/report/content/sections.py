"""Assembles sentences, tables and charts into the sections of the page."""

import dataclasses
from collections.abc import Sequence

from ltd_jax.report import paper
from ltd_jax.report.content import heatmaps, sentences, tables
from ltd_jax.report.content.baseline import build_baseline_comparison
from ltd_jax.report.content.cause_grid import build_first_screen
from ltd_jax.report.content.diagnosis_section import build_diagnosis_section
from ltd_jax.report.content.elements import Badge, Chart, Element, Page, PagePart, Section, Table
from ltd_jax.report.content.failed_examples import select_failed_examples
from ltd_jax.report.content.line_charts import LineChartBuilder
from ltd_jax.report.content.model_table import build_model_table
from ltd_jax.report.content.palette import Palette
from ltd_jax.report.formatting import escape_unprintable, format_count
from ltd_jax.report.statistics import sweeps
from ltd_jax.report.statistics.claims import MIN_LEARNED_ACCURACY, ClaimResult, evaluate_claims
from ltd_jax.report.statistics.comparisons import (
    Comparison,
    group_by,
    group_by_task,
    list_all_groups,
)
from ltd_jax.report.statistics.curves import FACTORS
from ltd_jax.report.statistics.marks import build_footnotes
from ltd_jax.report.statistics.seed_groups import SeedGroup, is_paper_study
from ltd_jax.report.statistics.verdicts import MIN_SEED_COUNT

# Longer tables start collapsed.
_MAX_OPEN_GROUPS, _MAX_OPEN_GRID_CELLS = 6, 40
_MAIN_FACTORS = ("gap", "length")


def build_page(comparisons: Sequence[Comparison], baseline: str | None = None) -> Page:
    """Build the content of the report, with one part for each of `comparisons`."""
    seed_groups = [group for comparison in comparisons for group in comparison.seed_groups]
    # Trials use their model's color, so their variants get no shades.
    trials = [
        dataclasses.replace(trial, variant="") for comparison in comparisons for trial in comparison.trials
    ]
    palette, all_groups = Palette(seed_groups + trials), list_all_groups(comparisons)
    return Page(
        title="Why each model fails" if seed_groups or not trials else "Hyperparameter search",
        subtitle=_describe_run_counts(all_groups),
        footnotes=build_footnotes(all_groups),
        colors={label: style.color for label, style in palette.model_styles.items()},
        parts=[_build_part(comparison, palette, baseline) for comparison in comparisons],
        cites_paper=any(group.paper_accuracy for group in seed_groups)
        or any(
            comparison.seed_groups and is_paper_study(comparison.seed_groups) for comparison in comparisons
        ),
    )


def _build_part(comparison: Comparison, palette: Palette, baseline: str | None) -> PagePart:
    summary: list[Element] = []
    sections = []
    if groups := comparison.seed_groups:
        summary += build_first_screen(groups)
        if baseline is not None:
            sections.append(
                Section(f"Against {baseline}", build_baseline_comparison(groups, baseline), is_open=True)
            )
        sections += _build_study_sections(groups, palette)
    if trials := comparison.trials:
        trials_by_model = group_by(trials, lambda trial: trial.model)
        summary.append([sentences.describe_search(model_trials) for model_trials in trials_by_model.values()])
        sections.append(_build_search_section(trials, is_open=not groups))
    summary.append(sentences.describe_data_ranges(comparison))
    sections.append(_build_provenance_section(comparison))
    nonempty_sections = [section for section in map(_drop_empty_elements, sections) if section.elements]
    return PagePart(comparison.name, summary, nonempty_sections)


def _build_study_sections(groups: Sequence[SeedGroup], palette: Palette) -> list[Section]:
    plotted_groups = sweeps.select_plotted_groups(groups)
    charts = LineChartBuilder(plotted_groups, palette)
    example_sections = [
        Section(
            f"Failing strings on {task}",
            [[example for group in task_groups for example in select_failed_examples(group)]],
            is_open=len(plotted_groups) == 1,
        )
        for task, task_groups in group_by_task(plotted_groups).items()
    ]
    return [
        Section(
            "Accuracy by gap and by length",
            list(map(charts.build_isolated_chart, _MAIN_FACTORS)),
            is_open=True,
        ),
        build_diagnosis_section(plotted_groups),
        Section(
            "Accuracy and cost",
            [
                tables.build_table1(plotted_groups),
                build_model_table(groups),
                Section(
                    "The four regions apart",
                    [tables.build_region_table(groups)],
                    is_open=len(groups) <= _MAX_OPEN_GROUPS,
                ),
                tables.build_repair_table(groups),
            ],
            is_open=True,
        ),
        _build_grid_section(plotted_groups, charts),
        *(_build_paper_sections(groups, charts) if is_paper_study(groups) else []),
        Section("Heat maps of gap and length", [heatmaps.build_gap_length_chart(plotted_groups)]),
        Section("Model size", [heatmaps.build_size_length_chart(groups, "size_by_length")]),
        Section(
            "Confounds and shortcuts",
            [
                charts.build_error_rate_chart(),
                charts.build_padding_control_chart(),
                tables.build_confound_table(groups),
                tables.build_baseline_table(groups),
                charts.build_completion_length_chart(),
            ],
        ),
        Section("Errors", [charts.build_first_error_chart(), *example_sections]),
        Section("Training", [*charts.build_learning_charts(), tables.build_hyperparameter_table(groups)]),
    ]


def _build_grid_section(groups: Sequence[SeedGroup], charts: LineChartBuilder) -> Section:
    table = tables.build_grid_table(groups)
    elements: list[Element] = [
        list(filter(None, map(sentences.describe_nonfinite_grid, groups))),
        *map(charts.build_grid_chart, FACTORS),
        heatmaps.build_grid_chart(groups),
        Section("Every cell", [table], is_open=len(table.rows) <= _MAX_OPEN_GRID_CELLS),
    ]
    return Section("Evaluation grid", elements, is_open=True)


def _build_paper_sections(groups: Sequence[SeedGroup], charts: LineChartBuilder) -> list[Section]:
    figures = [
        *map(charts.build_pooled_chart_by_model, _MAIN_FACTORS),
        *map(charts.build_ablation_chart, _MAIN_FACTORS),
        *map(charts.build_pooled_chart_by_task, _MAIN_FACTORS),
    ]
    return [_build_claims_section(groups), Section("The paper's figures", figures)]


def _build_claims_section(groups: Sequence[SeedGroup]) -> Section:
    method = (
        "Each task and model gets a verdict from a 95% interval over seeds: supported if all of it meets "
        "the condition, contradicted if none of it does. Otherwise, or with under "
        f"{MIN_SEED_COUNT} seeds, there is not enough data. Claims 3 to 9 leave out a run that did not "
        f"learn (under {MIN_LEARNED_ACCURACY:.0f}% in distribution, or only matching a trivial rule), "
        "and give no verdict between unequal budgets. "
        f"Claims 1 and 2 concern gaps up to {groups[0].data.test_gap} and lengths up to "
        f"{groups[0].data.test_length}: other test ranges can reverse them."
    )
    if not paper.has_same_data(groups[0].data):
        method += " These data are not the paper's, so no verdict here settles what it found."
    has_enough_seeds = any(group.seed_count >= MIN_SEED_COUNT for group in groups)
    return Section(
        "The paper's nine claims",
        [method, *map(_build_claim_subsection, evaluate_claims(groups))],
        is_open=has_enough_seeds,
        subtitle="" if has_enough_seeds else f"verdicts need --config.seeds={MIN_SEED_COUNT} or more",
    )


def _build_claim_subsection(result: ClaimResult) -> Section:
    claim = result.claim
    if overall_verdict := result.overall_verdict:
        badges = [Badge(overall_verdict, tables.VERDICT_CSS_CLASSES[overall_verdict])]
    else:
        badges = [
            Badge(f"{verdict}: {count}", tables.VERDICT_CSS_CLASSES[verdict])
            for verdict, count in result.verdict_counts.items()
        ]
    body = tables.build_claim_table(result) if result.findings else f"This needs {claim.required_runs}."
    marks = "".join(sorted({mark for finding in result.findings for mark in finding.marks}))
    return Section(f"{claim.number}. {claim.statement}{marks}", [body], badges=badges)


def _build_search_section(trials: Sequence[SeedGroup], is_open: bool) -> Section:
    elements: list[Element] = [
        tables.build_best_trial_table(trials),
        heatmaps.build_size_length_chart(trials, "search_size_by_length"),
        Section("Every trial", [tables.build_trial_table(trials)]),
    ]
    return Section("Search", elements, is_open)


def _build_provenance_section(comparison: Comparison) -> Section:
    records = [record for group in list_all_groups([comparison]) for record in group.records]
    data_settings = ", ".join(f"{key} = {value:,}" for key, value in comparison.data.to_dict().items())
    records_by_environment = group_by(
        records, lambda record: ", ".join(f"{key} {value}" for key, value in record.environment.items())
    )
    environments = [
        f"{format_count(len(members), 'run')}: {escape_unprintable(environment)}."
        for environment, members in records_by_environment.items()
        if environment
    ]
    return Section("Data and machines", [f"Data settings: {data_settings}.", *environments])


def _describe_run_counts(groups: Sequence[SeedGroup]) -> str:
    if not groups:
        return "No run has finished yet."
    seed_counts = [group.seed_count for group in groups]
    if max(seed_counts) == 1:
        seeds = "one seed"
    elif min(seed_counts) == max(seed_counts):
        seeds = f"{max(seed_counts)} seeds"
    else:
        seeds = f"{min(seed_counts)} to {max(seed_counts)} seeds"
    description = (
        f"{format_count(sum(seed_counts), 'run')}: "
        f"{format_count(len({group.task for group in groups}), 'task')}, "
        f"{format_count(len({group.model for group in groups}), 'model')}, {seeds}."
    )
    if diverged_count := sum(group.diverged_count for group in groups):
        description += f" {diverged_count} diverged."
    return description


def _drop_empty_elements(section: Section) -> Section:
    """Recursively remove the elements of `section` that have no data."""
    elements = [
        _drop_empty_elements(element) if isinstance(element, Section) else element
        for element in section.elements
    ]
    return dataclasses.replace(section, elements=list(filter(_has_data, elements)))


def _has_data(element: Element) -> bool:
    match element:
        case Section():
            return bool(element.elements)
        case Chart():
            return bool(element.panels)
        case Table():
            return bool(element.rows)
    return bool(element)
