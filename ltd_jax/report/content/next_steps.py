"""Chooses the next command for each cause: a remedy if one is known, or else a closer measurement."""

import itertools
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from etils import epath

from ltd_jax import limits
from ltd_jax.config.schema import DataSettings
from ltd_jax.report.content import remedies
from ltd_jax.report.content.elements import Command, Element
from ltd_jax.report.formatting import escape_unprintable, format_count
from ltd_jax.report.statistics.causes import CauseSummary
from ltd_jax.report.statistics.comparisons import group_by
from ltd_jax.runtime import files
from ltd_jax.tasks.registry import TASKS
from ltd_jax.workdir import layout
from ltd_jax.workdir.diagnosis import Finding
from ltd_jax.workdir.records import RunRecord

# For each cap of `ltd-jax diagnose`: the cause that it bounds, its smallest default, and its maximum.
_CAPS = {
    "gap": ("distance", 1024, limits.MAX_GAP),
    "padding": ("position", 1024, limits.MAX_GAP),
    "length": ("length", 128, limits.MAX_LENGTH),
}
_QUESTIONS = {
    "not_learned": "at which lengths and gaps it fails",
    "shortcut": "at which lengths the rule replaces the task",
    "position": "whether the padding that it tolerates depends on the gap and the length",
    "distance": "whether the gap that it tolerates depends on the target's length",
    "length": "whether the length that it tolerates depends on the gap",
    "stopping": "whether the length at which it stops correctly depends on the gap",
}


def suggest_diagnosis(summaries: Sequence[CauseSummary]) -> list[Element]:
    """Return the commands that diagnose the runs without a diagnosis, and that extend lower bounds."""
    undiagnosed = [
        record for summary in summaries for record in summary.group.records if not record.diagnosis
    ]
    has_weights = dict(zip(undiagnosed, files.map_parallel(_has_weights, undiagnosed), strict=True))
    elements: list[Element] = []
    if records := [record for record in undiagnosed if has_weights[record]]:
        text = f"No diagnosis yet for {format_count(len(records), 'run')}:"
        elements += _make_diagnose_commands(text, records)
    if records := [record for record in undiagnosed if record.kind == "outside"]:
        text = "Predictions in a file cannot be diagnosed. Give the model as a function of a list of prompts:"
        elements.append(Command(text, _format_external_diagnosis(records[0], {}, "diagnosis")))
    if count := sum(record.kind != "outside" and not has_weights[record] for record in undiagnosed):
        elements.append(f"No diagnosis for {format_count(count, 'run')} whose weights are not stored.")
    if any(has_weights.values()):  # The first command extends the other runs' searches too.
        return elements
    return elements + _suggest_larger_caps(summaries)


def suggest_next_step(record: RunRecord, finding: Finding) -> Command:
    """Return the command to try for `finding`, which is detected or unattributed."""
    if finding.is_detected and (remedy := _find_remedy(record, finding)):
        return remedy
    question = _QUESTIONS[finding.cause]
    if record.kind == "outside":
        line = _format_external_diagnosis(record, _narrow_ranges(record, finding), f"narrow-{finding.cause}")
        return Command(f"To see {question}, diagnose it on narrower ranges:", line)
    if record.run_directory and _has_weights(record):
        axes = _choose_grid(record, finding)
        grid_flags = [f"--{name}={','.join(map(str, sorted(set(values))))}" for name, values in axes.items()]
        arguments = ["evaluate", _format_path(record.run_directory), *_list_code_flags([record]), *grid_flags]
        return Command(f"To see {question}:", _format_command(arguments))
    return Command(
        "A closer look needs weights, which are not stored. To retrain:", _format_training(record, {})
    )


def _suggest_larger_caps(summaries: Sequence[CauseSummary]) -> list[Element]:
    causes = {cause for summary in summaries for cause in summary.lower_bounds}
    caps = {
        record: record.diagnosis.caps
        for summary in summaries
        if summary.lower_bounds
        for record in summary.group.records
        if record.diagnosis
    }
    records = list(itertools.compress(caps, files.map_parallel(_has_weights, list(caps))))
    smallest_caps = {
        name: min((getattr(caps[record], name) for record in records), default=0) for name in _CAPS
    }
    flags = []
    if all(smallest_caps[name] >= default for name, (_, default, _) in _CAPS.items()):
        flags = [
            f"--max-{name}={min(2 * smallest_caps[name], maximum)}"
            for name, (cause, _, maximum) in _CAPS.items()
            if cause in causes
        ]
    return _make_diagnose_commands("To search past the largest values tried:", records, flags)


def _find_remedy(record: RunRecord, finding: Finding) -> Command | None:
    if record.kind == "outside":
        return None
    is_built_in = not record.model_source
    recipe = remedies.RECIPE_REMEDIES.get((record.task, record.model))
    if finding.cause == "not_learned" and recipe and is_built_in:
        if record.settings.to_flat_dict()[recipe.key] != recipe.old_value:
            return None
        text = (
            f"{recipe.description} raised this model's validation accuracy on {record.task} from "
            f"{recipe.accuracies[0]}% to {recipe.accuracies[1]}%, in one seed at lengths up to 24:"
        )
        return Command(text, _format_training(record, recipe.settings))
    accuracies = remedies.POINTER_RESULTS.get(finding.cause, {}).get(record.task)
    if accuracies is None or (is_built_in and record.model == "pointer"):
        return None
    text = (
        f"Trained to gap 4 and length 8 on {record.task}, pointer scores {accuracies[0]}% on "
        f"longer {'gaps' if finding.cause == 'distance' else 'targets'}, up to 12, and five standard "
        f"models at most {accuracies[1]}%:"
    )
    arguments = ["--config=generalise", f"--config.task={record.task}", "--config.model.name=pointer"]
    return Command(text, _format_command([*arguments, f"--workdir=runs/{record.task}-pointer"]))


def _choose_grid(record: RunRecord, finding: Finding) -> dict[str, list[int]]:
    """Return grid axes that cross the limit of `finding` at both ends of the other factors' ranges."""
    data, limit, lengths = record.settings.data, finding.limit, _list_in_lengths(record)
    axes = {"gaps": [data.min_gap, data.max_gap], "lengths": [lengths[0], lengths[-1]]}
    if limit is None:
        axes["lengths"] += lengths[:: max(len(lengths) // 4, 1)]
    elif finding.cause == "distance":
        axes["gaps"] = _list_values_around(limit.value, limits.MAX_GAP)
    elif finding.cause == "position":
        padding = max(limit.value - limit.trained_max, 0) + data.max_padding
        axes["paddings"] = _list_values_around(padding, limits.MAX_GAP)
    else:
        axes["lengths"] = _list_values_around(limit.value, limits.MAX_LENGTH)
    return axes


def _list_values_around(limit: int, maximum: int) -> list[int]:
    return [min(value, maximum) for value in (limit, limit + 1, limit + limit // 2 + 1, 2 * limit + 2)]


def _narrow_ranges(record: RunRecord, finding: Finding) -> dict[str, int]:
    """Return data settings that halve the ranges of the factors other than that of `finding`."""
    data, lengths, settings = record.settings.data, _list_in_lengths(record), {}
    if finding.cause != "distance":
        settings["data.max_gap"] = (data.min_gap + data.max_gap) // 2
    if finding.cause not in ("length", "stopping"):
        settings["data.max_length"] = lengths[(len(lengths) - 1) // 2]
    return settings


def _list_in_lengths(record: RunRecord) -> list[int]:
    """A task allows only some lengths, so these come from its examples."""
    lengths = record.outcomes.loc[record.outcomes["region"] == "in", "length"]
    return sorted(set(lengths.tolist())) or [record.settings.data.max_length]


def _has_weights(record: RunRecord) -> bool:
    names = layout.WEIGHTS_FILE, layout.CHECKPOINTS_DIRECTORY
    return record.run_directory is not None and any((record.run_directory / name).exists() for name in names)


def _make_diagnose_commands(
    text: str, records: Sequence[RunRecord], flags: Sequence[str] = ()
) -> list[Element]:
    """Return a command for each workdir of `records`, which have run directories."""

    def get_workdir(record: RunRecord) -> epath.Path:
        directory = epath.Path(record.run_directory or ".")
        return directory.parent.parent if directory.parent.name == layout.RUNS_DIRECTORY else directory

    return [
        Command(
            "" if index else text,
            _format_command(["diagnose", _format_path(path), *_list_code_flags(runs), *flags]),
        )
        for index, (path, runs) in enumerate(group_by(records, get_workdir).items())
    ]


def _format_external_diagnosis(
    record: RunRecord, data_overrides: Mapping[str, int], workdir_name: str
) -> str:
    # An external model uses only the test set, so these settings take their defaults, and need no flag.
    defaults = DataSettings().to_flat_dict()
    data_overrides = {key: defaults[key] for key in ("data.train_size", "data.validation_size")} | dict(
        data_overrides
    )
    flags = ["--model=FILE.py:FUNCTION", f"--out=runs/{workdir_name}"]
    return _format_command(["diagnose", *_list_config_flags(record, data_overrides), *flags])


def _format_training(record: RunRecord, overrides: Mapping[str, Any]) -> str:
    """Return the command that trains `record` again, with `overrides` by config key."""
    settings = {"model.name": f"FILE.py:{record.model}" if record.model_source else record.model} | {
        key: value for key, value in record.settings.to_flat_dict().items() if not key.startswith("data.")
    }
    workdir = files.sanitize_filename(
        f"{record.task}-{record.model}-{'remedy' if overrides else 'retrained'}"
    )
    flags = [*_list_config_flags(record, {}), *_format_settings(settings | dict(overrides))]
    return _format_command([*flags, f"--workdir=runs/{workdir}"])


def _list_config_flags(record: RunRecord, data_overrides: Mapping[str, int]) -> list[str]:
    """Return the flags that select the task and the data of `record`."""
    defaults = DataSettings().to_flat_dict()
    data = record.settings.data.to_flat_dict() | dict(data_overrides)
    changes = {key: value for key, value in data.items() if value != defaults[key]}
    task = record.task if record.task in TASKS else f"FILE.py:{record.task}"
    return ["--config=base", *_format_settings({"task": task} | changes)]


def _list_code_flags(records: Sequence[RunRecord]) -> list[str]:
    """A workdir does not store the path of a user's model or task, so FILE.py stands for it."""
    names_by_flag = {
        "--model": {record.model for record in records if record.model_source},
        "--task": {record.task for record in records if record.task not in TASKS},
    }
    return [
        f"{flag}={','.join(f'FILE.py:{name}' for name in sorted(names))}"
        for flag, names in names_by_flag.items()
        if names
    ]


def _format_settings(settings: Mapping[str, Any]) -> list[str]:
    return [
        f"--config.{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in settings.items()
    ]


def _format_path(path: epath.Path) -> str:
    """Return `path` relative to the working directory, if it is inside it."""
    text = str(path)
    if PurePath(text).is_relative_to(os.getcwd()):
        text = os.path.relpath(text)
    return f"./{text}" if text.startswith("-") else text


def _format_command(arguments: Iterable[str]) -> str:
    return shlex.join(["ltd-jax", *map(escape_unprintable, arguments)])
