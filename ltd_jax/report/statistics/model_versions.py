"""Determines which runs with one model name, across workdirs, were trained with the same model."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ltd_jax.workdir.records import RunRecord
from ltd_jax.workdir.schema import USER_SOURCE
from ltd_jax.workdir.signature import Signature


class _Origin(NamedTuple):
    """The evidence that a run stores about its model's identity."""

    source: str
    signature: Signature | None
    runs_directory: str


def resolve_model_sources(records: Sequence[RunRecord]) -> list[RunRecord]:
    """Return `records` with `model_source` set so that it differs between versions of one model name."""
    origins_by_name: dict[tuple[str, bool], dict[RunRecord, _Origin]] = {}
    for record in records:
        if record.kind != "outside":
            directory = str(record.run_directory.parent) if record.run_directory else ""
            origins = origins_by_name.setdefault((str(record.model), bool(record.model_source)), {})
            origins[record] = _Origin(str(record.model_source), record.model_signature, directory)
    updated_records = {}
    for origins in origins_by_name.values():
        versions = _group_origins(sorted(set(origins.values()), key=repr))
        sources = {
            origin: _get_version_id(version, len(versions)) for version in versions for origin in version
        }
        for record, origin in origins.items():
            if sources[origin] != record.model_source:
                updated_records[record] = dataclasses.replace(record, model_source=sources[origin])
    return [updated_records.get(record, record) for record in records]


def _group_origins(origins: list[_Origin]) -> list[list[_Origin]]:
    """Partition `origins` into model versions."""
    versions = _merge_versions([[origin] for origin in origins], _is_linked)
    if any(itertools.starmap(_is_conflicting, itertools.combinations(origins, 2))):
        return versions
    # Without a conflict, incomparable signatures and unsigned built-in models count as one version.
    return _merge_versions(
        versions, lambda *pair: all(origin.signature or not origin.source for origin in pair)
    )


def _merge_versions(
    versions: list[list[_Origin]], is_linked: Callable[[_Origin, _Origin], bool]
) -> list[list[_Origin]]:
    """Merge any two versions that have a linked pair of origins and no conflicting pair."""
    merged: list[list[_Origin]] = []
    for version in versions:
        for other in list(merged):
            pairs = list(itertools.product(version, other))
            if any(is_linked(*pair) for pair in pairs) and not any(_is_conflicting(*pair) for pair in pairs):
                merged.remove(other)
                version = other + version
        merged.append(version)
    return merged


def _is_linked(first: _Origin, second: _Origin) -> bool:
    """Return whether two origins indicate the same model, provided that they do not conflict."""
    if first.runs_directory and first.runs_directory == second.runs_directory:
        return True  # A study verifies the stored runs of its model before it adds one.
    if first.signature and second.signature:
        return first.signature.is_comparable(second.signature)
    is_source_hash = first.source not in ("", USER_SOURCE)
    return first.source == second.source and (is_source_hash or not (first.signature or second.signature))


def _is_conflicting(first: _Origin, second: _Origin) -> bool:
    if first.signature and second.signature:
        is_comparable = first.signature.is_comparable(second.signature)
        return is_comparable and not first.signature.matches(second.signature)
    return not (first.signature or second.signature) and first.source != second.source


def _get_version_id(version: list[_Origin], version_count: int) -> str:
    """Return the `model_source` of `version`: a hash of its stored signatures if it needs a distinct one."""
    signatures = sorted(
        {json.dumps(origin.signature.to_json(), sort_keys=True) for origin in version if origin.signature}
    )
    if version_count == 1 or not signatures:
        return version[0].source
    return hashlib.sha256("".join(signatures).encode()).hexdigest()[:12]
