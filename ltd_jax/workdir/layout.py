"""The paths in a workdir, and its format version. `docs/workdir.md` describes each file."""

import contextlib
import itertools
from collections.abc import Iterator

from etils import epath

from ltd_jax.errors import UserError
from ltd_jax.runtime import files

FORMAT_VERSION = 2  # A checkpoint is one archive. In format 1 it is a directory, which is still readable.

# In the workdir.
MARKER_FILE = "workdir.json"
RESULTS_FILE = "results.csv"
DIAGNOSIS_TABLE_FILE = "diagnosis.csv"
TRIALS_FILE = "trials.csv"
TUNED_FILE = "tuned.json"
REPORT_DIRECTORY = "report"
RUNS_DIRECTORY = "runs"

# In a run directory.
CONFIG_FILE = "config.json"
SUMMARY_FILE = "summary.json"
OUTCOMES_FILE = "outcomes.csv.gz"
GRID_FILE = "grid.csv.gz"
DIAGNOSIS_FILE = "diagnosis.json"
RESOURCES_FILE = "resources.json"
COMPLETIONS_FILE = "completions.json"  # A text model's.
WEIGHTS_FILE = "weights.npz"
CHECKPOINTS_DIRECTORY = "checkpoints"
TENSORBOARD_DIRECTORY = "tensorboard"


def format_label(model: str, variant: str) -> str:
    """The display name of a model's variant, such as "lstm (model.width=64)"."""
    return f"{model} ({variant})" if variant else model


def get_run_directory(workdir: epath.Path, task: str, model: str, variant: str, seed: int) -> epath.Path:
    """The path of a run in `workdir`, which need not exist."""
    name = "-".join(filter(None, [task, model, variant, f"seed{seed}"]))
    return workdir / RUNS_DIRECTORY / files.sanitize_filename(name)


def is_finished(run_directory: epath.Path) -> bool:
    """Whether the run has its outcomes, which are written last."""
    return (run_directory / OUTCOMES_FILE).exists()


def list_run_directories(path: epath.Path) -> list[epath.Path]:
    """Every run of the workdir `path`, finished or not, or `path` itself if it is a run directory.

    Raises:
        UserError: `path` is neither, or has a format that is newer than `FORMAT_VERSION`.
    """
    if (path / MARKER_FILE).exists():
        check_format(path / MARKER_FILE)
        candidates = files.list_children(path / RUNS_DIRECTORY)
        has_config = files.map_parallel(lambda directory: (directory / CONFIG_FILE).exists(), candidates)
        run_directories = list(itertools.compress(candidates, has_config))
    elif (path / CONFIG_FILE).exists():
        run_directories = [path]
    else:
        cause = "is not a workdir or a run directory" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Give the workdir that a study printed when it started.")
    files.map_parallel(check_format, [directory / CONFIG_FILE for directory in run_directories])
    return run_directories


def check_format(path: epath.Path) -> int:
    """Return the format version of the marker or config file `path`. Raises UserError if it is too new."""
    with wrap_schema_errors(path):
        format_version = int(files.read_json(path)["format"])
    if format_version > FORMAT_VERSION:
        raise UserError(
            f"{path.parent} has format {format_version}, and this ltd-jax reads up to format "
            f"{FORMAT_VERSION}. Upgrade ltd-jax."
        )
    return format_version


def write_marker(workdir: epath.Path) -> None:
    """Mark `workdir` as a workdir of the current format."""
    files.write_json(workdir / MARKER_FILE, {"format": FORMAT_VERSION})


def upgrade_format(workdir: epath.Path) -> None:
    """Call before writing what an earlier version would misread, so that it rejects `workdir` instead."""
    if check_format(workdir / MARKER_FILE) < FORMAT_VERSION:
        write_marker(workdir)


@contextlib.contextmanager
def wrap_schema_errors(path: epath.Path) -> Iterator[None]:
    """Convert the error from a missing or mistyped field of the stored file `path` into a UserError."""
    try:
        yield
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} does not match its schema ({error!r}). Restore it from a copy.") from None
