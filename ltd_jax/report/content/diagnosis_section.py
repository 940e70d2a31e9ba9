"""Builds the section that gives each run's findings, probes and dependency maps."""

import os
from collections.abc import Sequence

from ltd_jax.report.content import next_steps
from ltd_jax.report.content.cause_grid import (
    FACTOR_NAMES,
    format_limits,
    get_diagnosis_anchor,
    get_range_name,
)
from ltd_jax.report.content.elements import (
    Badge,
    CauseReport,
    DependencyFigure,
    DependencyMatrix,
    Element,
    ProbePanel,
    ProbeSeries,
    Section,
)
from ltd_jax.report.formatting import escape_unprintable
from ltd_jax.report.statistics.causes import is_unattributed
from ltd_jax.report.statistics.comparisons import group_by
from ltd_jax.report.statistics.marks import format_marked_title
from ltd_jax.report.statistics.seed_groups import SeedGroup
from ltd_jax.report.wilson import compute_wilson_bounds
from ltd_jax.workdir.diagnosis import (
    CAUSES,
    Cause,
    Condition,
    DependencyMap,
    Diagnosis,
    Finding,
    Metric,
    Probe,
)
from ltd_jax.workdir.records import RunRecord

# For each panel: its x label, the cause whose limit it marks, and the label of each condition.
_PANELS: list[tuple[str, Cause, dict[Condition, str]]] = [
    (
        "Prompt size (letters)",
        "position",
        {"padding": "long padding", "padding_control": "control: same size"},
    ),
    ("Gap (letters)", "distance", {"gap": "long gap", "gap_control": "control: same letters in the padding"}),
    (
        "Target length (letters)",
        "length",
        {
            "length": "long target",
            "length_control": "control: short target, same distance",
            "length_padding_control": "control: short target, same prompt size",
        },
    ),
]
_METRIC_SUFFIXES: dict[Metric, str] = {
    "exact": "",
    "letters": ", ignoring where it ends",
    "size": ", answer's size only",
}


def build_diagnosis_section(groups: Sequence[SeedGroup]) -> Section:
    """Build a subsection for each of the plotted `groups` that has a diagnosis."""
    subsections = [
        _build_group_section(group, get_diagnosis_anchor(index), is_open=len(groups) == 1)
        for index, group in enumerate(groups)
        if any(record.diagnosis for record in group.records)
    ]
    method = (
        "Each factor is searched on fresh strings, with the others spread over the "
        f"{get_range_name(groups)}. A control keeps the prompt's size, and removes the cause in question. In "
        "the plots, bars are 95% intervals, the horizontal line is the accuracy below which a probe fails, "
        "and the dotted line ends the “in” range."
    )
    return Section("Diagnosis", [method, *subsections] if subsections else [], is_open=True)


def _build_group_section(group: SeedGroup, anchor: str, is_open: bool) -> Section:
    diagnoses = {record: record.diagnosis for record in group.records if record.diagnosis}
    run_sections = [
        Section(
            f"Seed {record.seed}",
            _build_run_elements(record, diagnosis),
            not index,
            _make_badges([diagnosis]),
        )
        for index, (record, diagnosis) in enumerate(diagnoses.items())
    ]
    elements = run_sections[0].elements if group.seed_count == 1 else run_sections
    badges = _make_badges(list(diagnoses.values()))
    return Section(format_marked_title(group), elements, is_open, badges, anchor=anchor)


def _make_badges(diagnoses: Sequence[Diagnosis]) -> list[Badge]:
    return [
        Badge(cause, cause)
        for cause in CAUSES
        if any(diagnosis.get_finding(cause).is_detected for diagnosis in diagnoses)
    ]


def _build_run_elements(record: RunRecord, diagnosis: Diagnosis) -> list[Element]:
    caps = diagnosis.caps
    elements: list[Element] = [
        [_describe_finding(record, finding) for finding in diagnosis.findings],
        *map(escape_unprintable, diagnosis.notes),
    ]
    if panels := _build_probe_panels(diagnosis):
        method = (
            f"The search was capped at gap {caps.gap:,}, padding {caps.padding:,} and length {caps.length:,}."
            f" A probe fails below {diagnosis.threshold:.0f}%."
        )
        elements += [method, panels]
    if diagnosis.dependency_maps:
        elements.append(
            "A dependency map has a column for each changed prompt letter and a row for each completion "
            "token, with the first wrong one in red. A darker cell is a larger fall in the token's "
            "probability (measured), or more changes that alter the true answer (expected). A vertical "
            "line stands for a marker or for letters that were not changed."
        )
    return [*elements, *map(_build_dependency_figure, diagnosis.dependency_maps)]


def _describe_finding(record: RunRecord, finding: Finding) -> CauseReport:
    if finding.is_detected:
        verdict = Badge("detected", finding.cause)
    elif finding.is_detected is None:
        verdict = Badge("unattributed" if is_unattributed(finding) else "not tested", "unsure")
    else:
        verdict = Badge("not detected", "good")
    has_failure = finding.is_detected or is_unattributed(finding)
    next_step = next_steps.suggest_next_step(record, finding) if has_failure else None
    return CauseReport(
        finding.cause, verdict, _describe_limit(finding), escape_unprintable(finding.evidence), next_step
    )


def _describe_limit(finding: Finding) -> str:
    limit = finding.limit
    if limit is None or finding.cause not in FACTOR_NAMES:
        return ""
    text = f"Limit: {FACTOR_NAMES[finding.cause]} {'≥ ' * limit.is_lower_bound}{format_limits([limit])}"
    if limit.is_lower_bound or (limit.low is None and limit.high is None):
        return f"{text}."
    low, high = ("unknown" if bound is None else f"{bound:,}" for bound in (limit.low, limit.high))
    return f"{text}, with a 95% interval of {low} to {high}."


def _build_probe_panels(diagnosis: Diagnosis) -> list[ProbePanel]:
    probes_by_series = group_by(diagnosis.probes, lambda probe: (probe.condition, probe.metric))
    panels = []
    for x_label, cause, labels in _PANELS:
        series = [
            _build_series(label + suffix, condition.endswith("control"), probes)
            for condition, label in labels.items()
            for metric, suffix in _METRIC_SUFFIXES.items()
            if (probes := probes_by_series.get((condition, metric)))
        ]
        if series:
            limit = diagnosis.get_finding(cause).limit
            panels.append(
                ProbePanel(x_label, series, diagnosis.threshold, limit.trained_max if limit else None)
            )
    return panels


def _build_series(label: str, is_control: bool, probes: Sequence[Probe]) -> ProbeSeries:
    points = []
    for value, repeats in sorted(group_by(probes, lambda probe: probe.value).items()):
        total_count = sum(probe.total_count for probe in repeats)
        accuracy = 100 * sum(probe.correct_count for probe in repeats) / total_count
        points.append((value, accuracy, *compute_wilson_bounds(accuracy, total_count)))
    return ProbeSeries(label, is_control, points)


def _build_dependency_figure(dependency_map: DependencyMap) -> DependencyFigure:
    completion, predicted = dependency_map.completion, dependency_map.predicted
    error_index = None if predicted == completion else len(os.path.commonprefix([completion, predicted]))
    cause = dependency_map.cause
    return DependencyFigure(
        title="A string that it solves" if cause is None else f"A string that it fails ({cause})",
        prompt=escape_unprintable(dependency_map.prompt),
        column_labels=[
            escape_unprintable(dependency_map.prompt[index]) for index in dependency_map.prompt_indices
        ],
        column_indices=dependency_map.prompt_indices,
        matrices=[
            DependencyMatrix(
                "measured", list(map(escape_unprintable, predicted)), dependency_map.measured, error_index
            ),
            DependencyMatrix("expected", list(map(escape_unprintable, completion)), dependency_map.expected),
        ],
    )
