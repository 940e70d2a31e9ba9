"""Builds the first screen: the grid of causes by task and model, and a sentence for each model."""

import math
from collections.abc import Callable, Iterable, Sequence

from ltd_jax.report.content import next_steps
from ltd_jax.report.content.elements import Badge, Element, Sentence, Table, TableCell
from ltd_jax.report.content.pivot import get_pivot_fields
from ltd_jax.report.formatting import (
    escape_unprintable,
    format_count,
    format_list,
    format_number,
    format_range,
    join_nonempty,
)
from ltd_jax.report.statistics import frames, sweeps
from ltd_jax.report.statistics.causes import LIMIT_CAUSES, CauseSummary, summarize_causes
from ltd_jax.report.statistics.comparisons import group_by, group_by_label, group_by_task
from ltd_jax.report.statistics.marks import NO_ACCURACY, get_marks
from ltd_jax.report.statistics.seed_groups import MIN_SOLVED_ACCURACY, SeedGroup
from ltd_jax.workdir.diagnosis import Cause, Limit

# The factor in which each cause's limit is measured.
FACTOR_NAMES: dict[Cause, str] = {
    "position": "prompt",
    "distance": "gap",
    "length": "length",
    "stopping": "length",
}
_SYMPTOMS: dict[Cause, str] = {
    "position": "on long prompts",
    "distance": "on distant targets",
    "length": "on long targets",
    "stopping": "to stop at the right step",
}
_MAX_NAMED_TASKS = 2  # With more, a model's sentence only counts tasks, to fit on a line.


def build_first_screen(all_groups: Sequence[SeedGroup]) -> list[Element]:
    """Return the grid, the sentences and their notes for `all_groups`, which share their data."""
    groups = sweeps.select_plotted_groups(all_groups)
    summaries = {group: summarize_causes(group) for group in groups}
    elements: list[Element] = [
        _build_grid(list(summaries.values())),
        [
            describe_model([summaries[group] for group in label_groups])
            for label_groups in group_by_label(groups).values()
        ],
    ]
    if len(groups) < len(all_groups):
        elements.append(
            f"Of {len(group_by_label(all_groups))} variants, the grid and the figures show each task and "
            "model's best on validation."
        )
    diagnoses = [
        (group, record.diagnosis) for group in groups for record in group.records if record.diagnosis
    ]
    notes = [(group.label, note) for group, diagnosis in diagnoses for note in diagnosis.notes]
    elements += [
        f"{label}: {' '.join(escape_unprintable(note) for _, note in label_notes)}"
        for label, label_notes in group_by(dict.fromkeys(notes), lambda note: note[0]).items()
    ]
    return [*elements, *next_steps.suggest_diagnosis(list(summaries.values()))]


def get_diagnosis_anchor(index: int) -> str:
    """Return the HTML id of the diagnosis of the plotted group at `index`."""
    return f"diagnosis{index + 1}"


def get_range_name(groups: Iterable[SeedGroup]) -> str:
    """Name the range of region "in", on which an external model was not trained."""
    return "trained range" if all(group.is_trained for group in groups) else "“in” range"


def format_limits(limits: Sequence[Limit]) -> str:
    """Return the range of `limits`, with that of their multiples: "6–9 (1–1.5×)"."""
    values, multiples = (
        format_range([limit.value for limit in limits], "{:,}".format),
        _format_multiples(limits),
    )
    return f"{values} ({multiples})" if multiples else values


def format_chance(chance: float) -> str:
    """Format `chance`, which is in percent, without rounding it to zero."""
    return "under 0.1%" if chance < 0.1 else f"{chance:.1f}%"


def describe_model(summaries: Sequence[CauseSummary]) -> Sentence:
    """Describe one model label, given its summary on each task."""
    groups = [summary.group for summary in summaries]
    describe = _describe_by_task if len(summaries) <= _MAX_NAMED_TASKS else _count_tasks_by_cause
    predicate = describe(summaries) or "shows no cause of failure among those tested"
    return Sentence(groups[0].label, groups[0].label + get_marks(groups), f"{predicate}.")


def _count_tasks_by_cause(summaries: Sequence[CauseSummary]) -> str:
    # Maps each cause to its number of runs on each task.
    run_counts: dict[str, list[int]] = {
        "not_learned": [len(summary.unlearned_accuracies) for summary in summaries],
        "shortcut": [len(summary.shortcut_rules) for summary in summaries],
        **{
            str(cause): [len(summary.detected.get(cause, [])) for summary in summaries]
            for cause in LIMIT_CAUSES
        },
        "unattributed": [summary.unattributed_count for summary in summaries],
        "no cause found": [summary.learned_count * (not summary.has_failure) for summary in summaries],
        "no diagnosis": [summary.undiagnosed_count for summary in summaries],
    }
    multiples: dict[str, str] = {
        cause: _format_detected_multiples(summaries, cause) for cause in LIMIT_CAUSES
    }
    clauses = [
        f"{name} on {sum(map(bool, counts))}" + (f" ({multiples[name]})" if multiples.get(name) else "")
        for name, counts in run_counts.items()
        if any(counts)
    ]
    seeds = ", in any seed" if any(summary.group.seed_count > 1 for summary in summaries) else ""
    return f"on {len(summaries)} tasks{seeds}: {', '.join(clauses)}" if clauses else ""


def _describe_by_task(summaries: Sequence[CauseSummary]) -> str:
    def qualify(text: str, count_runs: Callable[[CauseSummary], int], detail: str = "") -> str:
        """Return `text` with the tasks and runs that it applies to, or nothing if there is none."""
        if not (selected := list(filter(count_runs, summaries))):
            return ""
        run_count = sum(map(count_runs, selected))
        total_count = sum(summary.group.seed_count for summary in selected)
        runs = f"{run_count} of {total_count} runs" if run_count < total_count else ""
        tasks = "both tasks" if len(selected) > 1 else selected[0].group.task
        scope = join_nonempty(detail, tasks if len(summaries) > 1 else "", runs)
        return f"{text} ({scope})" if scope else text

    def describe_failure(cause: Cause) -> str:
        multiples = _format_detected_multiples(summaries, cause)
        detail = f"past {multiples}" if multiples else ""
        return qualify(_SYMPTOMS[cause], lambda summary: len(summary.detected.get(cause, [])), detail)

    def describe_lower_bound(cause: Cause) -> str:
        values = [summary.lower_bounds[cause].value for summary in summaries if cause in summary.lower_bounds]
        text = f"holds to {FACTOR_NAMES[cause]} {min(values, default=0):,}"
        text += ", the largest tried" if len(set(values)) == 1 else " or more"
        return qualify(text, lambda summary: summary.learned_count * (cause in summary.lower_bounds))

    failures = [
        qualify("in distribution", lambda summary: len(summary.unlearned_accuracies)),
        *map(describe_failure, LIMIT_CAUSES),
    ]
    clauses = [
        qualify(
            "solves “in”", lambda summary: summary.group.seed_count * _is_solved_without_diagnosis(summary)
        ),
        f"fails {format_list(filter(None, failures))}" if any(failures) else "",
        qualify("follows a simpler rule", lambda summary: len(summary.shortcut_rules)),
        qualify("has an unattributed limit", lambda summary: summary.unattributed_count),
        describe_lower_bound("distance"),
        describe_lower_bound("length"),
        qualify("has no diagnosis", lambda summary: summary.undiagnosed_count),
    ]
    return "; ".join(filter(None, clauses))


def _format_detected_multiples(summaries: Sequence[CauseSummary], cause: Cause) -> str:
    return _format_multiples(
        [limit for summary in summaries for limit in summary.detected.get(cause, []) if limit]
    )


def _is_solved_without_diagnosis(summary: CauseSummary) -> bool:
    return (
        not summary.is_diagnosed and len(summary.group.get_solved_records("in")) == summary.group.seed_count
    )


def _build_grid(summaries: Sequence[CauseSummary]) -> Table:
    groups = [summary.group for summary in summaries]
    cells = {
        (summary.group.task, summary.group.label): [_make_cell(summary, get_diagnosis_anchor(index))]
        for index, summary in enumerate(summaries)
    }
    captions = []
    if any(summary.detected or summary.unattributed or summary.lower_bounds for summary in summaries):
        captions.append(
            "Each limit is the largest prompt (position), gap (distance) or target length (length, "
            f"stopping) that holds, in letters, with its multiple of the {get_range_name(groups)}."
        )
    if any(summary.unattributed for summary in summaries):
        captions.append("An unattributed limit is one whose cause the controls could not separate.")
    if any(summary.lower_bounds for summary in summaries):
        captions.append("≥ marks the largest value tried.")
    if any(summary.unlearned_accuracies for summary in summaries):
        captions.append(f"not_learned is under {MIN_SOLVED_ACCURACY:.0f}% exact match in distribution.")
    if not all(summary.is_diagnosed for summary in summaries):
        captions.append("A cell without a diagnosis gives exact match (%) by region.")
    return Table(
        "causes",
        "Causes and limits",
        " ".join(captions),
        values=frames.build_diagnosis_frame(groups),
        is_grid=True,
        **get_pivot_fields(
            {task: TableCell(task) for task in group_by_task(groups)},
            {label: TableCell(label) for label in group_by_label(groups)},
            cells,
        ),
    )


def _make_cell(summary: CauseSummary, anchor: str) -> TableCell:
    group, badges, notes = summary.group, [], []

    def format_seeds(run_count: int) -> str:
        return f", {run_count}/{group.seed_count} seeds" if run_count < group.seed_count else ""

    def add_badge(text: str, css_class: str, run_count: int) -> None:
        badges.append(Badge(text + format_seeds(run_count), css_class))

    if accuracies := summary.unlearned_accuracies:
        # Rounding must not lift a failing accuracy to the threshold.
        accuracy = format_range(
            [min(value, MIN_SOLVED_ACCURACY - 0.1) for value in accuracies], format_number
        )
        add_badge(
            f"not_learned {accuracy}% (chance {format_chance(summary.chance)})",
            "not_learned",
            len(accuracies),
        )
    for rule, rules in group_by(summary.shortcut_rules, escape_unprintable).items():
        add_badge(f"shortcut “{rule}”", "shortcut", len(rules))
    for cause, limits in summary.detected.items():
        known_limits = list(filter(None, limits))
        add_badge(f"{cause} {format_limits(known_limits)}" if known_limits else cause, cause, len(limits))
    for cause, failures in summary.unattributed.items():
        if cause != "stopping" or "length" not in summary.unattributed:  # They share one failure.
            text = f"unattributed: {FACTOR_NAMES[cause]} {format_limits(failures)}"
            add_badge(text, "unsure", len(failures))
    if summary.is_diagnosed and not summary.has_failure:
        badges.append(
            Badge("no cause found", "unsure" if summary.untested or summary.has_padding_failure else "good")
        )
    notes += [
        f"{FACTOR_NAMES[cause]} ≥ {format_limits([limit])}{format_seeds(summary.learned_count)}"
        for cause, limit in summary.lower_bounds.items()
    ]
    if summary.has_padding_failure:
        notes.append("long padding itself fails")
    if summary.untested:
        notes.append(f"not tested: {', '.join(summary.untested)}")
    if not summary.is_diagnosed:
        if not badges:
            badges.append(Badge("no diagnosis", "unsure"))
        if len(summary.unlearned_accuracies) < group.seed_count:
            notes.append(_format_region_accuracies(group))
    elif summary.undiagnosed_count:
        notes.append(f"no diagnosis of {format_count(summary.undiagnosed_count, 'seed')}")
    badges[-1] = Badge(badges[-1].text + get_marks([group]), badges[-1].css_class)
    return TableCell(
        "",
        tuple(notes),
        badges=tuple(badges),
        anchor=anchor if summary.is_diagnosed else "",
        one_line_text="; ".join([*(badge.text for badge in badges), *notes]),
    )


def _format_region_accuracies(group: SeedGroup) -> str:
    accuracies = group.mean_accuracy[["in", "gap", "length"]]
    return ", ".join(
        f"{region} {format_number(accuracy) or NO_ACCURACY}"
        for region, accuracy in accuracies.items()
        if group.has_nonfinite or not math.isnan(accuracy)
    )


def _format_multiples(limits: Sequence[Limit]) -> str:
    """Empty if no limit has a multiple, as when the trained gap is always 0."""
    multiples = [limit.value / limit.trained_max for limit in limits if limit.trained_max]
    if not multiples:
        return ""
    return format_range(multiples, lambda value: f"{value:,.{int(value < 10)}f}".removesuffix(".0")) + "×"
