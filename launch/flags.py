"""The launchers' command line: the launcher's flags, then `--`, then the study's arguments."""

import argparse
import hashlib
import math
import re

from gcloud import LaunchError
from instance import Instance

_EXAMPLE = "-- --config=paper --workdir=gs://BUCKET/STUDY"


def parse_flags(instance_class: type[Instance], description: str, arguments: list[str]) -> argparse.Namespace:
    """Return the launcher's flags in `arguments`, plus `study_arguments` and their `workdir`.

    Raises:
        LaunchError: A flag is unknown, misplaced or invalid, or the study lacks a config or a gs:// workdir.
    """
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _make_parser(instance_class, description)
    options, unknown_arguments = parser.parse_known_args(arguments[:separator_index])
    if unknown_arguments:
        raise LaunchError(f"Unknown flag {unknown_arguments[0]}. The study's flags go after --: {_EXAMPLE}")
    study_arguments = arguments[separator_index + 1 :]
    for flag in (f"--{key.replace('_', '-')}" for key in vars(options)):
        if _get_flag_value(study_arguments, flag) is not None:
            raise LaunchError(f"{flag} is a launcher flag. Put it before the --.")
    options.study_arguments = study_arguments
    options.workdir = _parse_bucket_workdir(study_arguments)
    if not _get_flag_value(study_arguments, "--config"):
        raise LaunchError(f"The study has no --config. End the command with: {_EXAMPLE}")
    if _get_flag_value(study_arguments, "--distributed") is not None:
        raise LaunchError("Omit --distributed: it is added automatically on an instance with several hosts.")
    options.name = options.name or _make_instance_name(options.workdir)
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", options.name):
        raise LaunchError(
            f"Invalid --name={options.name}: expected up to 63 lowercase letters, digits "
            "and inner hyphens, starting with a letter."
        )
    return options


def _make_parser(instance_class: type[Instance], description: str) -> argparse.ArgumentParser:
    usage = f"%(prog)s --zone=ZONE --type=TYPE [flags] {_EXAMPLE}"
    parser = argparse.ArgumentParser(description=description, usage=usage, allow_abbrev=False)
    add_flag = parser.add_argument
    add_flag("--zone", required=True)
    instance_class.add_flags(parser)
    add_flag("--project", help="default: gcloud's default project")
    add_flag("--name", help="instance name (default: derived from the workdir)")
    add_flag("--spot", action="store_true", help="cheaper, but preemptible; the same command resumes")
    add_flag(
        "--max-hours", type=_parse_positive_float, default=24, help="time limit of the study (default: 24)"
    )
    add_flag("--keep", action="store_true", help="leave the instance running, and billed, after the study")
    add_flag("--install", help="git+URL@REF, or a wheel (default: this checkout)")
    add_flag("--file", action="append", default=[], help="extra file or directory to upload; repeatable")
    add_flag("--package", action="append", default=[], help="extra requirement to install; repeatable")
    add_flag("--service-account", help="default: the project's Compute Engine account")
    add_flag("--create-flag", action="append", default=[], help="extra flag for gcloud's create; repeatable")
    add_flag("--boot-minutes", type=_parse_positive_float, default=10, help="boot timeout (default: 10)")
    add_flag("--dry-run", action="store_true", help="print the commands without running them")
    add_flag("--yes", action="store_true", help="create the instance without confirmation")
    return parser


def _parse_positive_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value


def _get_flag_value(arguments: list[str], flag: str) -> str | None:
    """Return the last value passed as `flag=value` or `flag value`, or None if `flag` is absent."""
    last_value = None
    for index, argument in enumerate(arguments):
        name, separator, value = argument.partition("=")
        if name == flag:
            last_value = value if separator else "".join(arguments[index + 1 : index + 2])
    return last_value


def _parse_bucket_workdir(study_arguments: list[str]) -> str:
    workdir = (_get_flag_value(study_arguments, "--workdir") or "").rstrip("/")
    if not re.fullmatch(r"gs://[a-z0-9][a-z0-9._-]+(/[^/]+)*", workdir):
        raise LaunchError(
            "The study needs a --workdir in a bucket, or its results would be deleted with the instance. "
            f"End the command with: {_EXAMPLE}"
        )
    if match := re.search(r"[*?\[\]#]", workdir):
        raise LaunchError(f"gcloud treats {match[0]} as a special character. Pass a --workdir without it.")
    return workdir


def _make_instance_name(workdir: str) -> str:
    """The name depends only on `workdir`, so that a repeated command finds the existing instance."""
    words = re.findall(r"[a-z0-9]+", workdir.rpartition("/")[2].lower()[:30])
    return "-".join(["ltd", *words, hashlib.sha256(workdir.encode()).hexdigest()[:6]])
