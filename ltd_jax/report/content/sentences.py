"""Describes data ranges, evaluation grids and searches in sentences."""

from collections.abc import Sequence

from ltd_jax.report.content.elements import Sentence
from ltd_jax.report.formatting import format_count, format_list, format_magnitude, format_number
from ltd_jax.report.statistics import sweeps
from ltd_jax.report.statistics.comparisons import Comparison, list_all_groups
from ltd_jax.report.statistics.marks import format_marked_title, get_marks
from ltd_jax.report.statistics.seed_groups import SeedGroup


def describe_data_ranges(comparison: Comparison) -> str:
    """Define the regions of `comparison`. Only models that were trained here are said to be trained."""
    data = comparison.data
    is_trained = all(group.is_trained for group in list_all_groups([comparison]))
    return (
        f"“in” has gaps of {data.min_gap} to {data.max_gap} and target lengths of {data.min_length} to "
        f"{data.max_length}{', as in training' if is_trained else ''}. “gap”, “length” and “both” go beyond "
        f"that, to gap {data.test_gap} and length {data.test_length}; “ood” pools those three."
    )


def describe_nonfinite_grid(group: SeedGroup) -> Sentence | None:
    """Describe the grid points of `group` that had non-finite logits, or return None if none did."""
    positions = [
        position
        for record in group.records
        for position in record.grid.get("nonfinite_position", [])
        if position >= 0
    ]
    if not positions:
        return None
    count = format_count(len(positions), "grid cell")
    predicate = f"returned non-finite logits from position {min(positions):,}: no accuracy in {count}."
    return Sentence(group.label, format_marked_title(group), predicate)


def describe_search(trials: Sequence[SeedGroup]) -> Sentence:
    """Describe the best of `trials`, which belong to one model, on each task."""
    results = [
        f"{format_number(trial.validation_metrics['validation_accuracy']) or '?'}%{get_marks([trial])} on "
        f"{trial.task} ({trial.variant or 'one trial'}, {format_magnitude(trial.param_count)} parameters)"
        for trial in sweeps.select_best_variants(trials)
    ]
    count = format_count(len(trials), "trial")
    predicate = f"reaches a validation accuracy of {format_list(results)}, the best of {count}."
    return Sentence(trials[0].model, trials[0].model, predicate)
