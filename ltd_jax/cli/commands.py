"""Executing a command: each passes its flags to `api`, and its outcome becomes an exit status."""

import argparse
import dataclasses
import errno
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from ltd_jax import api, logs
from ltd_jax.cli.parser import create_parser
from ltd_jax.errors import TerminationRequested, UserError
from ltd_jax.runtime import signals
from ltd_jax.runtime.saved_work import SavedWork

if TYPE_CHECKING:
    from ltd_jax.config.parsing import StudyConfig
    from ltd_jax.data.grid_cells import GridSpec

EXIT_FAILURE = 1
EXIT_USER_ERROR = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: the same command resumes.
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """The entry point of `ltd-jax` and of `python -m ltd_jax.main`."""
    with signals.handle_signals(), signals.run_watchdog():
        logs.use_thread_lock()
        try:
            status = run_command(sys.argv[1:] if arguments is None else arguments)
        except Exception:
            _exit_immediately(EXIT_FAILURE, traceback.format_exc())
        if status:
            _exit_immediately(status)
        # The work is complete, so a signal during the interpreter's shutdown must not change the status.
        signals.ignore_signals()
    sys.exit(0)


def run_command(arguments: Sequence[str]) -> int:
    """Execute the command line `arguments`, print any error, and return the exit status."""
    saved_work = SavedWork()
    with signals.handle_signals():
        with signals.allow_forced_exit(lambda: _exit_immediately(*_describe_stop(saved_work))):
            status, message = _execute_command(arguments, saved_work)
        if status:
            print(message, file=sys.stderr)
    return status


def _exit_immediately(status: int, message: str = "") -> NoReturn:
    """Exit without waiting for a running compilation or for another host."""
    try:
        print(message.rstrip(), end="\n" if message else "", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:  # Ctrl-C may have terminated the reader of a pipe.
        os._exit(status)


def _execute_command(arguments: Sequence[str], saved_work: SavedWork) -> tuple[int, str]:
    """Returns the exit status and, unless that is 0, the final message."""
    try:
        if arguments and arguments[0].startswith("--") and arguments[0] not in ("--help", "--version"):
            arguments = ["run", *arguments]
        flags, overrides = create_parser().parse_known_args(arguments)
        flags.overrides = overrides
        if flags.overrides and "config" not in flags:
            raise UserError(
                f"Unexpected argument {flags.overrides[0]!r}. See ltd-jax {flags.command} --help."
            )
        logs.configure_logging()
        if flags.command not in ("run", "evaluate", "diagnose"):
            saved_work.default_description = "The output is incomplete."
        COMMANDS[flags.command](flags, saved_work)
    except UserError as error:
        return EXIT_USER_ERROR, f"error: {error} {saved_work.describe()}".rstrip()
    except OSError as error:
        return EXIT_FAILURE, f"error: {_describe_os_error(error)} {saved_work.describe()}".rstrip()
    except TerminationRequested:
        return _describe_stop(saved_work)
    except Exception as error:
        if description := saved_work.describe():
            error.add_note(description)
        raise
    return 0, ""


def _describe_os_error(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error
    is_missing = error.errno == errno.ENOENT
    fix = (
        "restore the file or correct the path"
        if is_missing
        else "free space, or fix access or the connection"
    )
    return f"{cause}. Saved work is intact: {fix}, and run again."


def _describe_stop(saved_work: SavedWork) -> tuple[int, str]:
    status = EXIT_INTERRUPTED if signals.get_stop_signal() == signal.SIGINT else EXIT_STOPPED
    return status, saved_work.format_stop_message()


def _parse_config(flags: argparse.Namespace) -> "StudyConfig":
    from ltd_jax.cli import overrides
    from ltd_jax.config.parsing import parse_config

    return parse_config(overrides.build_config(flags.config, overrides.parse_overrides(flags.overrides)))


def _run_study(flags: argparse.Namespace, saved_work: SavedWork) -> None:
    from ltd_jax.cli.overrides import get_default_workdir

    if flags.ray:
        api.restrict_driver_to_cpu()  # A config file may compute with JAX.
    config = _parse_config(flags)
    if not flags.distributed and (flags.processes is not None or flags.process_id is not None):
        raise UserError("--processes and --process-id need --distributed=HOST:PORT.")
    coordinator = (flags.distributed, flags.processes, flags.process_id) if flags.distributed else None
    workdir = get_default_workdir(flags.config, config) if flags.workdir is None else flags.workdir
    results = api.run_study(config, workdir, flags.ray, saved_work, coordinator)
    if results.records:
        print(results)
    if not results.is_complete:
        raise TerminationRequested


def _parse_grid(flags: argparse.Namespace) -> "GridSpec":
    from ltd_jax.cli.overrides import parse_grid_axis
    from ltd_jax.data.grid_cells import GridSpec

    grid = GridSpec(
        parse_grid_axis("gaps", flags.gaps),
        parse_grid_axis("lengths", flags.lengths),
        parse_grid_axis("paddings", flags.paddings),
    )
    return grid if flags.count is None else grid._replace(example_count=flags.count)


def _export_data(flags: argparse.Namespace, _: SavedWork) -> None:
    has_grid = any(value is not None for value in (flags.gaps, flags.lengths, flags.paddings, flags.count))
    grid = _parse_grid(flags) if has_grid else None
    print(*api.export_data(_parse_config(flags), flags.out, flags.format, grid), sep="\n")


def _complete_prompts(flags: argparse.Namespace, _: SavedWork) -> None:
    print(*api.load(flags.run, flags.model, flags.task).complete(flags.prompts), sep="\n")


def _evaluate_grid(flags: argparse.Namespace, saved_work: SavedWork) -> None:
    cells = api.evaluate_runs(flags.run, *_parse_grid(flags), flags.model, flags.task, saved_work)
    print(cells.drop(columns="control_correct").to_string(index=False, float_format="%.1f"))


def _diagnose(flags: argparse.Namespace, saved_work: SavedWork) -> None:
    from ltd_jax.evaluation.text_models import TextOptions, format_flag

    caps = flags.max_gap, flags.max_padding, flags.max_length
    option_names = [field.name for field in dataclasses.fields(TextOptions)]
    given = {name: value for name, value in vars(flags).items() if value is not None}
    if flags.run is not None:
        given_flags = [
            format_flag(name) for name in ["config", "out", "name", *option_names] if name in given
        ]
        if unexpected := [*given_flags, *flags.overrides, *["--seed"] * bool(flags.seed)]:
            raise UserError(
                f"{unexpected[0]} applies only to a text model. Stored runs keep their own settings."
            )
        print(api.diagnose_runs(flags.run, flags.model, flags.task, caps, saved_work))
        return
    if not (flags.config and flags.model and flags.out):
        raise UserError(
            "Give a workdir, or a text model as in: "
            "ltd-jax diagnose --config=quick --config.task=base --model=hf:NAME --out=DIR"
        )
    if flags.task:
        flags.overrides.append(f"--config.task={flags.task}")
    config = _parse_config(flags)
    options = TextOptions(**{name: given[name] for name in option_names if name in given})
    print(
        api.diagnose_text_model(
            flags.model, config, flags.out, flags.name, flags.seed, caps, options, saved_work
        )
    )


def _score_predictions(flags: argparse.Namespace, _: SavedWork) -> None:
    fields = {"id_field": flags.id_field, "completion_field": flags.completion_field}
    print(api.score(flags.test, flags.predictions, flags.out, flags.name, flags.seed, **fields))


def _write_report(flags: argparse.Namespace, _: SavedWork) -> None:
    print(api.compare(*flags.workdirs, out=flags.out, baseline=flags.baseline))


COMMANDS = {
    "run": _run_study,
    "data": _export_data,
    "complete": _complete_prompts,
    "evaluate": _evaluate_grid,
    "diagnose": _diagnose,
    "score": _score_predictions,
    "report": _write_report,
}
