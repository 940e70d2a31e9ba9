"""Footnote marks for values that include a diverged, trivial or non-finite run."""

import collections
from collections.abc import Iterable, Sequence

from ltd_jax.report.formatting import escape_unprintable
from ltd_jax.report.statistics.seed_groups import SeedGroup

DIVERGED_MARK = "†"
TRIVIAL_MARK = "‡"
NONFINITE_MARK = "§"
NO_ACCURACY = f"n/a{NONFINITE_MARK}"
FOOTNOTES = {
    DIVERGED_MARK: f"{DIVERGED_MARK} includes a run that diverged, scored from its best finite checkpoint.",
    TRIVIAL_MARK: (
        f"{TRIVIAL_MARK} includes a run whose accuracy in distribution only matches a trivial rule's"
    ),
    NONFINITE_MARK: (
        f"{NONFINITE_MARK} includes a run that returned non-finite logits. A region or point with such "
        "strings has no accuracy (n/a)."
    ),
}
_MAX_LISTED_LABELS = 6


def get_marks(groups: Sequence[SeedGroup]) -> str:
    """Return the marks to append to any value computed from `groups`."""
    is_marked = {
        DIVERGED_MARK: any(group.diverged_count for group in groups),
        TRIVIAL_MARK: any(group.trivial_rules for group in groups),
        NONFINITE_MARK: any(group.has_nonfinite for group in groups),
    }
    return "".join(mark for mark, applies in is_marked.items() if applies)


def format_marked_title(group: SeedGroup) -> str:
    """Return "LABEL on TASK", followed by the marks of `group`."""
    return f"{group.label} on {group.task}{get_marks([group])}"


def build_footnotes(groups: Sequence[SeedGroup]) -> list[str]:
    """Return one footnote for each mark of `groups`."""
    marks = get_marks(groups)
    footnotes = [FOOTNOTES[mark] for mark in (DIVERGED_MARK, NONFINITE_MARK) if mark in marks]
    if TRIVIAL_MARK in marks:
        footnotes.append(f"{FOOTNOTES[TRIVIAL_MARK]}: {_describe_trivial_rules(groups)}.")
    return footnotes


def _describe_trivial_rules(groups: Iterable[SeedGroup]) -> str:
    labels_by_rule = collections.defaultdict(list)
    for group in groups:
        for rule, count in collections.Counter(group.trivial_rules.values()).items():
            score = next(record.baselines[rule]["in"] for record in group.records if rule in record.baselines)
            description = f"“{escape_unprintable(rule)}” scores {score:.1f} on {group.task}"
            suffix = f" in {count} of {group.seed_count} seeds" if count < group.seed_count else ""
            labels_by_rule[description].append(group.label + suffix)
    return "; ".join(f"{rule} ({_abbreviate_labels(labels)})" for rule, labels in labels_by_rule.items())


def _abbreviate_labels(labels: Sequence[str]) -> str:
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return ", ".join(labels[:_MAX_LISTED_LABELS]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
