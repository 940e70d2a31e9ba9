"""The commands and their flags. `overrides` parses the `--config.KEY=VALUE` flags that remain."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NoReturn

import ltd_jax
from ltd_jax.errors import UserError
from ltd_jax.version import VERSION

_OVERRIDES_HELP = (
    "Any setting can be overridden: --config.train.steps=1000. A list sweeps it: --config.model.width=64,128."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, flags: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(flags, self.dest) not in (self.default, values):
            parser.error(f"{option_string} is given twice")
        setattr(flags, self.dest, values)


def _parse_integer(text: str) -> int:
    """Unlike `int`, accepts 1e4."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value.is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer")
    return int(value)


def create_parser() -> argparse.ArgumentParser:
    """A parser whose result has the command's name in `command`."""
    epilog = "The default COMMAND is run: ltd-jax run --help lists its flags."
    parser = _Parser(prog="ltd-jax", description=ltd_jax.__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str, takes_config: bool = False) -> Callable[..., Any]:
        """Returns the new command's `add_argument`."""
        epilog = _OVERRIDES_HELP if takes_config else None
        subparser = subparsers.add_parser(
            name, help=description, description=description, epilog=epilog, allow_abbrev=False
        )
        subparser.register("action", None, _StoreOnce)
        if takes_config:
            config_help = "a file, or a name such as quick, paper or odd:mamba"
            subparser.add_argument("--config", required=True, help=config_help)
        return subparser.add_argument

    add = add_command("run", "Train, score and report a study; the same command resumes it.", True)
    add("--workdir", help="a directory or gs:// path (default: under runs/)")
    add("--ray", metavar="ADDRESS", help="distribute the runs over a Ray cluster; local starts one")
    add("--distributed", nargs="?", const="auto", metavar="HOST:PORT", help="train together with other hosts")
    add("--processes", type=_parse_integer, help="the number of hosts, with --distributed=HOST:PORT")
    add("--process-id", type=_parse_integer, help="this host's index, from 0")

    add = add_command("data", "Export the strings that a config trains and tests on.", True)
    add("--out", required=True, metavar="DIR")
    add("--format", choices=["jsonl", "tfds"], default="jsonl", type=str.lower)
    _add_grid_arguments(add, "; any of these flags exports a grid, with its controls, as the test file")

    add = add_command("complete", "Print a trained model's completion of each prompt.")
    add("run", metavar="RUN", help="a run's directory, or a workdir with one run")
    _add_code_arguments(add)
    add("prompts", nargs="+", metavar="PROMPT", help="such as xMP1wIy1oPlak2")

    add = add_command("evaluate", "Test trained runs on a grid, and add that to their report.")
    add("run", metavar="WORKDIR", help="a workdir for every run in it, or one run's directory")
    _add_code_arguments(add)
    _add_grid_arguments(add)

    add = add_command("diagnose", "Find why trained runs, or any text model, fail, and at which limits.")
    add("run", nargs="?", metavar="WORKDIR", help="a workdir for every run in it, or one run's directory")
    add(
        "--model", help="FILE.py:CLASS for your own stored runs; or a text model, FILE.py:FUNCTION or hf:NAME"
    )
    add("--task", help="FILE.py:FUNCTION, if the task is your own")
    for factor, default in (("gap", "1,024"), ("padding", "1,024"), ("length", "128")):
        add(f"--max-{factor}", type=_parse_integer, metavar="N", help=f"the cap (default: {default} or more)")
    add("--config", help="for a text model: its tasks, and the ranges that count as in distribution")
    add("--out", metavar="WORKDIR", help="for a text model: where its results go")
    add("--name", help="for a text model: its name in the report (default: its own)")
    add("--seed", type=_parse_integer, default=0, help="for a text model: selects its few-shot examples")
    for flag, description in (
        ("--budget", "the most prompts for each task (default: 10,000 for hf:, no limit for a function)"),
        ("--shots", "solved examples before each prompt (default: 12 for hf:, 0 for a function)"),
        ("--batch-size", "for hf:, the most prompts decoded together (default: 32, or 256 with CUDA)"),
    ):
        add(flag, type=_parse_integer, metavar="N", help=description)
    add(
        "--spaced", action=argparse.BooleanOptionalAction, help="separate the letters (default: only for hf:)"
    )
    add("--instruction", metavar="TEXT", help="text that precedes the examples")
    add("--chat", action="store_true", default=None, help="for hf:, use the model's chat template")
    add(
        "--trust-remote-code",
        action="store_true",
        default=None,
        help="for hf:, execute the repository's code",
    )

    add = add_command("score", "Score any model's predictions for an exported test file.")
    add("test", metavar="TEST.jsonl")
    add("predictions", metavar="PREDICTIONS", help="JSON Lines or CSV with id and completion")
    add("--out", required=True, metavar="WORKDIR")
    add("--name", help="the model's name in the report (default: the file's)")
    add("--seed", type=_parse_integer, default=0, help="distinguishes several runs of one model")
    add("--id-field", default="id", metavar="FIELD", help="a column or JSON path, like doc.id (default: id)")
    add("--completion-field", metavar="FIELD", help="the same, like filtered_resps.0 (default: completion)")

    add = add_command("report", "Rebuild a workdir's report, or compare several.")
    add("workdirs", nargs="+", metavar="WORKDIR")
    add("--out", metavar="DIR", help="default: the workdir itself, or runs/comparison for several")
    add("--baseline", metavar="MODEL", help="give every other model's difference from this one")
    return parser


def _add_grid_arguments(add: Callable[..., Any], help_suffix: str = "") -> None:
    for axis in ("gaps", "lengths", "paddings"):
        add(f"--{axis}", metavar="N,N,...", help=f"the grid's {axis}")
    add("--count", type=_parse_integer, help=f"strings in each cell (default: 100){help_suffix}")


def _add_code_arguments(add: Callable[..., Any]) -> None:
    add("--model", help="FILE.py:CLASS, if the model is your own")
    add("--task", help="FILE.py:FUNCTION, if the task is your own")
