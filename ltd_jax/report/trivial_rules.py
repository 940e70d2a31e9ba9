"""Detects runs whose in-distribution accuracy equals that of a trivial rule, such as copying."""

from ltd_jax.report.nonfinite import mask_nonfinite
from ltd_jax.report.wilson import compute_wilson_bounds
from ltd_jax.workdir.records import RunRecord

_MIN_RULE_FRACTION = 0.95  # A model that follows a rule still makes errors of its own.
_MAX_DIFFERENCE = 5.0  # In points. With few examples, the interval alone would admit almost any rule.
_MIN_ACCURACY = 2.0  # In percent. A lower bound below this is consistent with an untrained model.


def find_matching_trivial_rule(record: RunRecord) -> str | None:
    """Return the key of `record.baselines` whose `in` score the run only matches, or None.

    A rule matches if the run is within 5 points of it, and the run's 95% Wilson interval overlaps the range
    from 0.95 times the rule's score to that score. The nearest matching rule is returned. None is returned
    for a perfect run, a run near zero, and a task that is itself one of the rules.
    """
    rule_scores = {rule: scores["in"] for rule, scores in record.baselines.items() if "in" in scores}
    is_task_trivial = any(min(record.baselines[rule].values()) == 100 for rule in rule_scores)
    correct = mask_nonfinite(record.outcomes).loc[record.outcomes["region"] == "in", "correct"]
    if is_task_trivial or correct.all() or correct.hasnans:
        return None
    accuracy = 100 * correct.mean()
    differences = {
        rule: abs(score - accuracy)
        for rule, score in rule_scores.items()
        if abs(score - accuracy) <= _MAX_DIFFERENCE and score < 100
    }
    if not differences:
        return None
    low, high = compute_wilson_bounds(accuracy, len(correct))
    matching_rules = [
        rule
        for rule in differences
        if _MIN_ACCURACY <= low <= rule_scores[rule] and high >= _MIN_RULE_FRACTION * rule_scores[rule]
    ]
    return min(matching_rules, key=differences.__getitem__, default=None)
