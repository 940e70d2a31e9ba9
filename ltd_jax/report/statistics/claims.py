"""The paper's nine claims, each with a statistical test that was fixed before any result."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ltd_jax.report.formatting import format_count, format_list, format_magnitude, format_signed
from ltd_jax.report.statistics import intervals, sweeps
from ltd_jax.report.statistics.comparisons import group_by_label, group_by_task
from ltd_jax.report.statistics.intervals import Interval
from ltd_jax.report.statistics.marks import get_marks
from ltd_jax.report.statistics.seed_groups import MIN_SOLVED_ACCURACY, SeedGroup, have_equal_budgets
from ltd_jax.report.statistics.verdicts import (
    MIN_SEED_COUNT,
    UNDECIDED,
    VERDICTS,
    Condition,
    reduce_all,
    reduce_any,
)

MARGIN = 5.0  # In percentage points. A smaller difference counts as negligible.
MIN_LEARNED_ACCURACY = 50.0  # In distribution, in percent.


@dataclass(frozen=True)
class Finding:
    """A claim's verdict on one task and model."""

    task: str
    model: str
    verdict: str
    interval: Interval | None
    note: str = ""
    marks: str = ""
    is_exception: bool = False  # The paper excludes this case from the claim, so it is not counted.


@dataclass(frozen=True)
class Claim:
    """A statement from the paper, and the function that tests it."""

    number: int
    statement: str
    condition: str
    required_runs: str
    evaluate: Callable[[Sequence[SeedGroup]], Iterator[Finding]]
    is_existential: bool = False  # One supporting finding establishes the claim.


@dataclass(frozen=True)
class ClaimResult:
    """All findings on one claim."""

    claim: Claim
    findings: list[Finding]

    @property
    def verdict_counts(self) -> dict[str, int]:
        """The non-zero counts of findings by verdict, excluding the paper's exceptions."""
        verdicts = [finding.verdict for finding in self.findings if not finding.is_exception]
        return {verdict: verdicts.count(verdict) for verdict in VERDICTS if verdict in verdicts}

    @property
    def overall_verdict(self) -> str | None:
        """The verdict on the whole claim. None if the claim has findings and is not existential."""
        if not self.verdict_counts:
            return UNDECIDED
        return reduce_any(list(self.verdict_counts)) if self.claim.is_existential else None


def evaluate_claims(groups: Sequence[SeedGroup]) -> list[ClaimResult]:
    """Test each of `CLAIMS` on `groups`, which must share their data. Search trials are ignored."""
    evidence = [group for group in groups if not group.is_trial]
    return [ClaimResult(claim, list(claim.evaluate(evidence))) for claim in CLAIMS]


def _make_finding(
    groups: Sequence[SeedGroup], condition: Condition, interval: Interval | None, note: str = ""
) -> Finding:
    verdict = condition.get_verdict(interval)
    return Finding(groups[0].task, groups[0].label, verdict, interval, note, get_marks(groups))


def _select_learned_runs(group: SeedGroup) -> SeedGroup:
    """Drop the runs of `group` that did not learn the task, which are no evidence about the model."""
    has_learned = group.accuracy["in"] >= MIN_LEARNED_ACCURACY
    records = tuple(
        record
        for record in group.records
        if has_learned[record.seed] and record.seed not in group.trivial_rules
    )
    return group if len(records) == group.seed_count else replace(group, records=records)


def _describe_unlearned_runs(groups: Sequence[SeedGroup]) -> list[str]:
    counts = {group: group.seed_count - _select_learned_runs(group).seed_count for group in groups}
    return [
        f"{count} of {format_count(group.seed_count, 'seed')} of {group.label} did not learn {group.task}"
        for group, count in counts.items()
        if count
    ]


def _estimate_on_learned_runs(
    groups: Sequence[SeedGroup], region: str, alpha: float = intervals.ALPHA
) -> Interval | None:
    """Estimate one group's accuracy in `region`, or the difference of two. None if one has no learned run."""
    learned_groups = list(map(_select_learned_runs, groups))
    if not all(group.records for group in learned_groups):
        return None
    samples = [group.get_sample(region) for group in learned_groups]
    if len(samples) == 1:
        return intervals.estimate_mean(samples[0])
    return intervals.estimate_difference(samples[0], samples[1], alpha)


def _add_caveats(finding: Finding, groups: Sequence[SeedGroup]) -> Finding:
    """Note the excluded runs of `groups`, and set the verdict to `UNDECIDED` if their budgets differ."""
    notes, verdict = [finding.note, *_describe_unlearned_runs(groups)], finding.verdict
    if len(groups) > 1 and not have_equal_budgets(groups):
        budgets = dict.fromkeys(
            "unknown" if group.training_budget is None else f"{group.training_budget:,}" for group in groups
        )
        notes.append(f"budgets (steps × batch size) are not equal: {format_list(budgets)}")
        verdict = UNDECIDED
    return replace(finding, verdict=verdict, note="; ".join(filter(None, notes)))


def _evaluate_learned_runs(
    groups: Sequence[SeedGroup], region: str, condition: Condition, note: str = ""
) -> Finding:
    interval = _estimate_on_learned_runs(groups, region)
    return _add_caveats(_make_finding(groups, condition, interval, note), groups)


def _compare_regions(
    group: SeedGroup, first_region: str, second_region: str, condition: Condition
) -> Finding:
    """Test the accuracy in `first_region` minus that in `second_region`, on the runs that solve "in"."""
    solved = replace(group, records=group.get_solved_records("in"))
    if not solved.records:
        return _make_finding([group], condition, None, "no seed solves “in”")
    samples = solved.get_sample(first_region), solved.get_sample(second_region)
    note = ""
    if solved.seed_count < group.seed_count:
        note = f"{solved.seed_count} of {group.seed_count} seeds solve “in”"
    return _make_finding([group], condition, intervals.estimate_paired_difference(*samples), note)


def _evaluate_gap_effect(groups: Sequence[SeedGroup]) -> Iterator[Finding]:
    for group in groups:
        if group.has_accuracy("in", "gap"):
            finding = _compare_regions(group, "in", "gap", Condition(-MARGIN, MARGIN, is_closed=True))
            is_exception = (group.model, group.task) in (("mamba", "period"), ("transformer", "rev"))
            yield replace(finding, is_exception=is_exception and group.is_paper_model)


def _evaluate_length_effect(groups: Sequence[SeedGroup]) -> Iterator[Finding]:
    for group in groups:
        if group.has_accuracy("in", "gap", "length"):
            yield _compare_regions(group, "gap", "length", Condition(low=MARGIN))


def _evaluate_accuracy(
    groups: Sequence[SeedGroup], task: str, region: str, condition: Condition, exempt_model: str | None = None
) -> Iterator[Finding]:
    for group in groups:
        if group.task == task and group.has_accuracy(region):
            finding = _evaluate_learned_runs([group], region, condition)
            yield replace(finding, is_exception=group.model == exempt_model and group.is_paper_model)


def _evaluate_size_effect(groups: Sequence[SeedGroup]) -> Iterator[Finding]:
    for variants in sweeps.group_variants(group for group in groups if group.has_accuracy("in", "length")):
        variants_by_size = sweeps.group_by_param_count(variants)
        if len(variants_by_size) > 1:
            yield replace(_compare_sizes(variants_by_size), model=variants[0].model)


def _compare_sizes(variants_by_size: dict[int, list[SeedGroup]]) -> Finding:
    """Compare the largest size with the smallest that solves "in", using the best variant of each."""
    condition = Condition(high=MARGIN)
    best_variants = [variants[0] for variants in variants_by_size.values()]
    largest = best_variants[-1]
    solved_variants = (group for group in best_variants if group.mean_accuracy["in"] >= MIN_SOLVED_ACCURACY)
    smallest = next(solved_variants, largest)
    if smallest is largest:
        return _make_finding(best_variants, condition, None, "no size below the largest solves “in”")
    pair = [largest, smallest]
    note = " against ".join(format_magnitude(group.param_count) for group in pair) + " parameters"
    if all(
        _is_learning_rate_tuned(variants) for variants in variants_by_size.values() if variants[0] in pair
    ):
        return _evaluate_learned_runs(pair, "length", condition, note)
    note += "; the learning rate was not tuned per size"
    return replace(_evaluate_learned_runs(pair, "length", condition, note), verdict=UNDECIDED)


def _is_learning_rate_tuned(variants: Sequence[SeedGroup]) -> bool:
    return variants[0].is_tuned or len({group.settings.train.learning_rate for group in variants}) > 1


def _evaluate_task_rankings(groups: Sequence[SeedGroup]) -> Iterator[Finding]:
    scored_groups = [group for group in groups if group.has_accuracy("ood")]
    # For each pair of tasks, maps a label's group on the first task to its group on the second.
    contrasts: dict[tuple[str, str], dict[SeedGroup, SeedGroup]] = {
        tasks: {} for tasks in itertools.combinations(group_by_task(scored_groups), 2)
    }
    for label_groups in group_by_label(scored_groups).values():
        for (first,), (second,) in itertools.combinations(group_by_task(label_groups).values(), 2):
            contrasts[first.task, second.task][first] = second
    contrasts = {
        tasks: pairs for tasks, pairs in contrasts.items() if len({group.model for group in pairs}) > 1
    }
    for tasks, pairs in contrasts.items():
        alpha = intervals.ALPHA / sum(map(len, contrasts.values()))  # Bonferroni, over every interval.
        yield _find_rank_reversal(" and ".join(tasks), pairs, alpha)


def _find_rank_reversal(task_names: str, pairs: dict[SeedGroup, SeedGroup], alpha: float) -> Finding:
    """Return the strongest evidence that two models in `pairs` rank the two tasks in opposite orders."""
    differences = {pair[0]: _estimate_on_learned_runs(pair, "ood", alpha) for pair in pairs.items()}
    condition, candidates = Condition(low=MARGIN), []
    for first, second in itertools.permutations(differences, 2):
        if first.model == second.model:
            continue
        groups = [first, second, pairs[first], pairs[second]]
        labels = f"{first.label} and {second.label}"
        finding = Finding(task_names, labels, UNDECIDED, None, marks=get_marks(groups))
        if (first_difference := differences[first]) and (second_difference := differences[second]):
            leads = first_difference, -second_difference
            verdict = UNDECIDED
            if min(lead.seed_count for lead in leads) >= MIN_SEED_COUNT:
                verdict = reduce_all([condition.get_verdict(lead) for lead in leads])
            weaker_lead = min(leads, key=lambda lead: lead.low)
            estimates = format_list(
                map(format_signed, (first_difference.estimate, second_difference.estimate))
            )
            note = f"{first.task} − {pairs[first].task}: {estimates}"
            finding = replace(finding, verdict=verdict, interval=weaker_lead, note=note)
        candidates.append(_add_caveats(finding, groups))
    overall_verdict = reduce_any([candidate.verdict for candidate in candidates])
    return max(
        (candidate for candidate in candidates if candidate.verdict == overall_verdict),
        key=lambda candidate: candidate.interval.low if candidate.interval else -math.inf,
    )


def _evaluate_ablation(
    groups: Sequence[SeedGroup], model: str, baseline_model: str, effects: dict[str, tuple[str, int]]
) -> Iterator[Finding]:
    """`effects` maps each task to a region and the claimed sign of `model` minus `baseline_model` there."""
    for pair in sweeps.pair_models(
        [group for group in groups if group.task in effects], model, baseline_model
    ):
        region, sign = effects[pair[0].task]
        if all(group.has_accuracy(region) for group in pair):
            condition = Condition(low=0) if sign > 0 else Condition(high=0)
            note = f"{region}, claimed {'above' if sign > 0 else 'below'} 0"
            finding = _evaluate_learned_runs(pair, region, condition, note)
            yield replace(finding, model=f"{pair[0].label} − {pair[1].label}")


CLAIMS = (
    Claim(
        1,
        "The gap barely matters, as far as tested (except for mamba on “period” and transformer on “rev”)",
        "“in” − “gap” within ±5, among runs that solve “in”",
        "gaps beyond training",
        _evaluate_gap_effect,
    ),
    Claim(
        2,
        "Length matters more than the gap, as far as each was tested",
        "“gap” − “length” above 5, among runs that solve “in”",
        "gaps and lengths beyond training",
        _evaluate_length_effect,
    ),
    Claim(
        3,
        "“sort” carries over to unseen lengths (except for mamba)",
        "“length” above 50",
        "the task “sort”",
        partial(
            _evaluate_accuracy,
            task="sort",
            region="length",
            condition=Condition(low=50),
            exempt_model="mamba",
        ),
    ),
    Claim(
        4,
        "No model solves “even” at unseen lengths",
        "“length” below 60",
        "the task “even”",
        partial(_evaluate_accuracy, task="even", region="length", condition=Condition(high=60)),
    ),
    Claim(
        5,
        "No model masters “odd”, even in distribution",
        "“in” below 95",
        "the task “odd”",
        partial(_evaluate_accuracy, task="odd", region="in", condition=Condition(high=95)),
    ),
    Claim(
        6,
        "More parameters do not extend the length handled",
        "“length” of the largest size − that of the smallest that solves “in”, below 5",
        "a sweep of sizes and learning rates",
        _evaluate_size_effect,
    ),
    Claim(
        7,
        "No ranking of tasks holds across architectures",
        "two models order two tasks oppositely, each by over 5 in “ood”, corrected for the number of pairs",
        "two models on two tasks",
        _evaluate_task_rankings,
        is_existential=True,
    ),
    Claim(
        8,
        "Attention helps the LSTM on long “base”, “case” and “period”, and hurts on long “odd”",
        "the sign of lstm_attention − lstm in “length”",
        "both LSTMs on one of those tasks",
        partial(
            _evaluate_ablation,
            model="lstm_attention",
            baseline_model="lstm",
            effects={
                "base": ("length", 1),
                "case": ("length", 1),
                "period": ("length", 1),
                "odd": ("length", -1),
            },
        ),
    ),
    Claim(
        9,
        "Dropping positions helps on long gaps for “rev”, “pal” and “dyck”, and on long “sort”",
        "the sign of transformer_nope − transformer in “gap” (for “sort”, in “length”)",
        "both Transformers on one of those tasks",
        partial(
            _evaluate_ablation,
            model="transformer_nope",
            baseline_model="transformer",
            effects={"rev": ("gap", 1), "pal": ("gap", 1), "dyck": ("gap", 1), "sort": ("length", 1)},
        ),
    ),
)
