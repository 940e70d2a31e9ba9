"""Partitions run records into seed groups, and seed groups into comparisons that share their data."""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from ltd_jax.config.schema import OPTION_PREFIX, TUNABLE_KEYS, DataSettings
from ltd_jax.errors import UserError
from ltd_jax.report import paper
from ltd_jax.report.formatting import escape_unprintable, join_nonempty
from ltd_jax.report.statistics.model_versions import resolve_model_sources
from ltd_jax.report.statistics.record_checks import check_record
from ltd_jax.report.statistics.seed_groups import SeedGroup
from ltd_jax.workdir.records import RunRecord

# Hashable (key, formatted value) pairs.
type _Attributes = tuple[tuple[str, str], ...]
type _Partition = dict[_Attributes, list[RunRecord]]

_HASH_KEYS = ("data_checksum", "model_source")
_SHORT_HASH_LENGTH = 8


@dataclass(frozen=True, eq=False)
class Comparison:
    """Seed groups with equal data settings and, within each task, identical examples."""

    name: str  # The data attributes that differ from other comparisons'. Empty if there is no other.
    data: DataSettings
    seed_groups: tuple[SeedGroup, ...]  # Excludes `trials`.
    trials: tuple[SeedGroup, ...]


def group_comparisons(records: Iterable[RunRecord]) -> list[Comparison]:
    """Partition `records` into comparisons, largest first. The result is independent of their order.

    Raises:
        UserError: A record is malformed.
    """
    records = list(records)
    for record in records:
        check_record(record)
    partition = sorted(
        _partition_by_data(resolve_model_sources(records)).items(),
        key=lambda item: (-len(item[1]), _get_natural_sort_key(str(item[0]))),
    )
    names = _describe_differences(attributes for attributes, _ in partition)
    group_lists = [_build_seed_groups(members) for _, members in partition]
    groups_by_name = group_by(
        (group for groups in group_lists for group in groups), lambda group: (group.task, group.label)
    )
    comparisons = []
    for name, groups in zip(names, group_lists, strict=True):
        groups = [
            dataclasses.replace(group, data_variant=name)
            if len(groups_by_name[group.task, group.label]) > 1
            else group
            for group in groups
        ]
        trials = tuple(group for group in groups if group.is_trial)
        seed_groups = tuple(group for group in groups if not group.is_trial)
        comparisons.append(Comparison(name, groups[0].data, seed_groups, trials))
    return comparisons


def list_all_groups(comparisons: Iterable[Comparison]) -> list[SeedGroup]:
    """Return the seed groups and the trials of all `comparisons`."""
    return [group for comparison in comparisons for group in comparison.seed_groups + comparison.trials]


def check_baseline(comparisons: Iterable[Comparison], baseline: str | None) -> None:
    """Raise `UserError`, with the choices, unless `baseline` is None or the label of a seed group."""
    labels = list(group_by_label(group for comparison in comparisons for group in comparison.seed_groups))
    if baseline is not None and baseline not in labels:
        choices = f"Choose one of: {'; '.join(labels)}." if labels else "No finished run can be a baseline."
        raise UserError(f"Unknown baseline {baseline!r}. {choices}")


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by `key`. Keys and members keep their order of first appearance."""
    items_by_key: dict[Key, list[Item]] = {}
    for item in items:
        items_by_key.setdefault(key(item), []).append(item)
    return items_by_key


def group_by_task(groups: Iterable[SeedGroup]) -> dict[str, list[SeedGroup]]:
    """Group `groups` by task: the paper's tasks in its order, then the others by name."""
    return group_by(sorted(groups, key=_get_task_sort_key), lambda group: group.task)


def group_by_label(groups: Iterable[SeedGroup]) -> dict[str, list[SeedGroup]]:
    """Group `groups` by label: the paper's models in its order, then the others by name."""
    return group_by(sorted(groups, key=_get_label_sort_key), lambda group: group.label)


def _partition_by_data(records: list[RunRecord]) -> _Partition:
    """Checksums differ between tasks, so equal data settings are split only if one task has several."""
    partition: _Partition = {}
    records_by_dataset = group_by(records, lambda record: (record.settings.data, str(record.task)))
    for (data, _), members in records_by_dataset.items():
        by_checksum = group_by(members, lambda record: str(record.data_checksum))
        most_common, *others = sorted(
            by_checksum, key=lambda checksum: (-len(by_checksum[checksum]), checksum)
        )
        attributes = tuple((f"data.{key}", str(value)) for key, value in data.to_dict().items())
        partition.setdefault(attributes, []).extend(by_checksum[most_common])
        for checksum in others:
            partition.setdefault((*attributes, ("data_checksum", checksum)), []).extend(by_checksum[checksum])
    return partition


def _build_seed_groups(records: list[RunRecord]) -> list[SeedGroup]:
    """Return the seed groups of `records`, which share their data, in display order."""
    groups = []
    for (task, model, variant), members in _group_by_unique_name(records).items():
        repeats = _split_repeats(members)
        for number, repeat_records in repeats.items():
            full_variant = join_nonempty(variant, f"repeat={number}" if len(repeats) > 1 else "")
            groups.append(SeedGroup(task, model, full_variant, tuple(repeat_records)))
    return sorted(groups, key=lambda group: (_get_task_sort_key(group), _get_label_sort_key(group)))


def _group_by_unique_name(records: list[RunRecord]) -> dict[tuple[str, str, str], list[RunRecord]]:
    """Group by (task, model, variant), extending each variant until its runs have equal settings."""
    variants = {record: escape_unprintable(record.variant) for record in records}

    def get_name(record: RunRecord) -> tuple[str, str, str]:
        return escape_unprintable(record.task), escape_unprintable(record.model), variants[record]

    # An extended variant can collide with one from a sweep, so repeat until no label is ambiguous.
    while ambiguous_partitions := [
        partition
        for same_label_records in group_by(variants, lambda record: get_name(record)[1:]).values()
        for partition in _partition_by_settings(same_label_records)
        if len(partition) > 1
    ]:
        for partition in ambiguous_partitions:
            for suffix, members in zip(_describe_differences(partition), partition.values(), strict=True):
                variants |= {record: join_nonempty(variants[record], suffix) for record in members}
    return group_by(variants, get_name)


def _partition_by_settings(records: list[RunRecord]) -> list[_Partition]:
    """Return partitions of `records`, which share a label. The parts of each need distinct labels.

    A label also names a mean over tasks, so only settings that were tuned per task may vary under it.
    """
    full_partition = group_by(records, _get_attributes)
    records_by_task = group_by(records, lambda record: str(record.task))
    task_partitions = [group_by(task_records, _get_attributes) for task_records in records_by_task.values()]
    if all(record.kind == "trial" for record in records):
        return task_partitions
    # Tuned values that are used under other conditions lack the `tuned` flag, but come from one study.
    studies = group_by(records, lambda record: record.run_directory and record.run_directory.parent).values()
    is_single_study = any(set(map(_get_attributes, study)) == set(full_partition) for study in studies)
    if not (is_single_study or all(record.tuned for record in records)):
        return [full_partition]
    untunable_partition = group_by(records, _get_untunable_attributes)
    if len(untunable_partition) == 1:
        return task_partitions
    return [untunable_partition] if len(task_partitions) > 1 else [full_partition]


def _get_attributes(record: RunRecord) -> _Attributes:
    """Return everything, apart from the data, that must be equal within a seed group."""
    settings = record.settings.to_flat_dict() if record.kind != "outside" else {}
    attributes = {key: value for key, value in settings.items() if key.startswith(("model.", "train."))}
    attributes["kind"] = record.kind
    if record.model_source:
        attributes["model_source"] = record.model_source
    return tuple(sorted((escape_unprintable(key), _format_value(value)) for key, value in attributes.items()))


def _get_untunable_attributes(record: RunRecord) -> _Attributes:
    return tuple(
        (key, value)
        for key, value in _get_attributes(record)
        if key not in TUNABLE_KEYS and not key.startswith(OPTION_PREFIX)
    )


def _format_value(value: Any) -> str:
    """Format integral floats as integers, so that 0 and 0.0 compare equal."""
    return escape_unprintable(int(value) if isinstance(value, float) and value.is_integer() else value)


def _split_repeats(records: list[RunRecord]) -> dict[int, list[RunRecord]]:
    """Map repeat numbers, from 1, to runs with distinct seeds.

    Runs with equal seed and outcomes count once. A run with the same seed but other outcomes is a repeat.
    """
    repeats: dict[int, list[RunRecord]] = {}
    for _, seed_records in sorted(group_by(records, lambda record: record.seed).items()):
        unique_records: list[RunRecord] = []
        for record in sorted(seed_records, key=_get_duplicate_sort_key):
            if not any(record.outcomes.equals(other.outcomes) for other in unique_records):
                unique_records.append(record)
                repeats.setdefault(len(unique_records), []).append(record)
    return repeats


def _get_duplicate_sort_key(record: RunRecord) -> tuple[bool, int, str]:
    """Among copies of a run, prefer one with a diagnosis, then the largest evaluation grid."""
    return record.diagnosis is None, -len(record.grid), str(record.run_directory)


def _describe_differences(attribute_sets: Iterable[_Attributes]) -> list[str]:
    """For each attribute set, list as `key=value` the attributes that are not equal in all sets."""
    mappings = [dict(attributes) for attributes in attribute_sets]
    keys = sorted({key for mapping in mappings for key in mapping})
    values_by_key = {key: {mapping.get(key) for mapping in mappings} for key in keys}

    def format_attribute(key: str, value: str) -> str:
        prefixes = {(other or "")[:_SHORT_HASH_LENGTH] for other in values_by_key[key]}
        if key in _HASH_KEYS and len(prefixes) == len(values_by_key[key]):
            value = value[:_SHORT_HASH_LENGTH]
        return escape_unprintable(f"{key}={value}")

    differing_keys = [key for key in keys if len(values_by_key[key]) > 1]
    return [
        ", ".join(format_attribute(key, mapping[key]) for key in differing_keys if key in mapping)
        for mapping in mappings
    ]


def _get_task_sort_key(group: SeedGroup) -> tuple[Any, ...]:
    return _get_name_sort_key(group.task, paper.TASKS)


def _get_label_sort_key(group: SeedGroup) -> tuple[Any, ...]:
    return _get_name_sort_key(group.model, paper.MODELS), _get_natural_sort_key(group.variant)


def _get_name_sort_key(name: str, paper_names: tuple[str, ...]) -> tuple[Any, ...]:
    return paper_names.index(name) if name in paper_names else len(paper_names), _get_natural_sort_key(name)


def _get_natural_sort_key(name: str) -> tuple[Any, ...]:
    """Compare embedded numbers by value, so that width=64 sorts before width=128."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e-[0-9]+)?)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)], name
