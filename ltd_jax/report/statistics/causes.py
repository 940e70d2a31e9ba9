"""Pools the diagnoses of a seed group's runs."""

from dataclasses import dataclass

from ltd_jax.report.statistics.seed_groups import MIN_SOLVED_ACCURACY, SeedGroup
from ltd_jax.workdir.diagnosis import Cause, Diagnosis, Finding, Limit
from ltd_jax.workdir.records import RunRecord

LIMIT_CAUSES: tuple[Cause, ...] = ("position", "distance", "length", "stopping")


@dataclass(frozen=True, eq=False)
class CauseSummary:
    """The causes of one seed group's failures. Each list has one item per run that it applies to."""

    group: SeedGroup
    unlearned_accuracies: list[float]  # Includes the runs without a diagnosis.
    chance: float
    shortcut_rules: list[str]
    detected: dict[Cause, list[Limit | None]]  # Of `LIMIT_CAUSES`.
    unattributed: dict[Cause, list[Limit]]
    # The smallest lower bound of each cause that no run shows, and that every run that learned excludes.
    lower_bounds: dict[Cause, Limit]
    untested: list[Cause]  # In every diagnosed run that learned.
    has_padding_failure: bool  # Long padding fails, where a gap of the same size shows that position holds.
    learned_count: int  # Of the diagnosed runs.
    unattributed_count: int
    undiagnosed_count: int

    @property
    def is_diagnosed(self) -> bool:
        return self.undiagnosed_count < self.group.seed_count

    @property
    def has_failure(self) -> bool:
        return bool(self.unlearned_accuracies or self.shortcut_rules or self.detected or self.unattributed)


def is_unattributed(finding: Finding) -> bool:
    """Return whether the model fails past the limit of `finding`, for a cause that controls left open."""
    return finding.is_detected is None and finding.limit is not None and not finding.limit.is_lower_bound


def summarize_causes(group: SeedGroup) -> CauseSummary:
    """Pool the diagnoses of `group`. A run without one can only be `not_learned`, by its outcomes."""
    diagnoses = [record.diagnosis for record in group.records if record.diagnosis]
    undiagnosed_accuracies = [
        group.accuracy.at[record.seed, "in"] for record in group.records if record.diagnosis is None
    ]
    learned = [diagnosis for diagnosis in diagnoses if not diagnosis.get_finding("not_learned").is_detected]
    detected, unattributed, lower_bounds, untested = {}, {}, {}, []
    for cause in LIMIT_CAUSES if learned else ():
        findings = [diagnosis.get_finding(cause) for diagnosis in learned]
        if limits := [finding.limit for finding in findings if finding.is_detected]:
            detected[cause] = limits
        if failures := [finding.limit for finding in findings if finding.limit and is_unattributed(finding)]:
            unattributed[cause] = failures
        bounds = [
            finding.limit
            for finding in findings
            if finding.is_detected is False and finding.limit and finding.limit.is_lower_bound
        ]
        if len(bounds) == len(findings):
            lower_bounds[cause] = min(bounds, key=lambda limit: limit.value)
        if not failures and all(finding.is_detected is None for finding in findings):
            untested.append(cause)
    # Both causes limit the target's length, which holds only if neither does.
    lower_bounds.pop("stopping", None)
    if "stopping" in detected or "stopping" in unattributed:
        lower_bounds.pop("length", None)
    shortcuts = [diagnosis.get_finding("shortcut") for diagnosis in diagnoses]
    return CauseSummary(
        group=group,
        unlearned_accuracies=[
            *(diagnosis.accuracy for diagnosis in diagnoses if diagnosis not in learned),
            *(accuracy for accuracy in undiagnosed_accuracies if accuracy < MIN_SOLVED_ACCURACY),
        ],
        chance=diagnoses[0].chance if diagnoses else _compute_chance(group.first_record),
        shortcut_rules=[finding.rule or "a simpler rule" for finding in shortcuts if finding.is_detected],
        detected=detected,
        unattributed=unattributed,
        lower_bounds=lower_bounds,
        untested=untested,
        has_padding_failure=any(map(_has_padding_failure, learned)),
        learned_count=len(learned),
        unattributed_count=sum(any(map(is_unattributed, diagnosis.findings)) for diagnosis in learned),
        undiagnosed_count=len(undiagnosed_accuracies),
    )


def _has_padding_failure(diagnosis: Diagnosis) -> bool:
    probes = [probe for probe in diagnosis.probes if probe.condition == "padding"]
    position = diagnosis.get_finding("position")
    if not (probes and position.limit and position.limit.is_lower_bound):
        return False
    return max(probes, key=lambda probe: probe.value).accuracy < diagnosis.threshold


def _compute_chance(record: RunRecord) -> float:
    """Return the accuracy in "in" of uniform letters, given each answer's length."""
    completion_lengths = record.outcomes.loc[record.outcomes["region"] == "in", "completion_length"]
    letter_probability = 1 / max(record.settings.data.alphabet_size, 1)
    return float(100 * (letter_probability ** (completion_lengths - 1)).mean())
