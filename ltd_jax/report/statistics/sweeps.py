"""Selects among a model's variants or a search's trials, always by validation metrics."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ltd_jax.config.schema import OPTION_PREFIX, TUNABLE_KEYS
from ltd_jax.report.statistics.comparisons import group_by, group_by_label, group_by_task
from ltd_jax.report.statistics.seed_groups import SeedGroup, sort_by_validation

MAX_PLOTTED_LABELS = 12  # More lines than this in one panel are indistinguishable.


def group_variants(groups: Iterable[SeedGroup]) -> list[list[SeedGroup]]:
    """Partition `groups` into the variants of each task and model."""
    variants = group_by(groups, lambda group: (group.task, group.model, str(group.first_record.model_source)))
    return list(variants.values())


def select_best_variants(groups: Iterable[SeedGroup]) -> list[SeedGroup]:
    """Return the best of `groups` for each task and model."""
    return [sort_by_validation(variants)[0] for variants in group_variants(groups)]


def group_by_param_count(variants: Iterable[SeedGroup]) -> dict[int, list[SeedGroup]]:
    """Map each known parameter count, in ascending order, to its `variants`, best first."""
    by_param_count = group_by(sort_by_validation(variants), lambda group: group.param_count or 0)
    return {count: by_param_count[count] for count in sorted(by_param_count) if count}


def get_hyperparameters(group: SeedGroup, peers: Iterable[SeedGroup]) -> dict[str, Any]:
    """Return the settings of `group` to display, by config key.

    These are the tunable keys, `train.early_stopping`, the model options, and any `train` key whose value
    differs in one of `peers`.
    """
    peer_settings = [peer.settings.to_flat_dict() for peer in peers]
    return {
        key: value
        for key, value in group.settings.to_flat_dict().items()
        if key in TUNABLE_KEYS
        or key == "train.early_stopping"
        or key.startswith(OPTION_PREFIX)
        or (key.startswith("train.") and any(settings[key] != value for settings in peer_settings))
    }


def strip_variants(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Clear the variant of each group that is unique for its task and model, so labels match across tasks."""
    groups_by_name = group_by(groups, lambda group: (group.task, group.model))
    return [
        group if len(groups_by_name[group.task, group.model]) > 1 else replace(group, variant="")
        for group in groups
    ]


def select_plotted_groups(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Return all `groups`, or only the best variants if there are more than `MAX_PLOTTED_LABELS` labels."""
    if len(group_by_label(groups)) <= MAX_PLOTTED_LABELS:
        return list(groups)
    return strip_variants(select_best_variants(groups))


def pair_models(
    groups: Iterable[SeedGroup], first_model: str, second_model: str
) -> list[tuple[SeedGroup, SeedGroup]]:
    """Pair two of the paper's models on each task: equal variants, or the only variant of each."""
    pairs = []
    for task_groups in group_by_task(group for group in groups if group.is_paper_model).values():
        candidates = [
            (first, second)
            for first in task_groups
            for second in task_groups
            if (first.model, second.model) == (first_model, second_model)
        ]
        pairs += [
            (first, second)
            for first, second in candidates
            if first.variant == second.variant or len(candidates) == 1
        ]
    return pairs
