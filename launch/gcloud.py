"""Running gcloud, and reporting its failures."""

import re
import shlex
import shutil
import subprocess

# Pattern in gcloud's error output -> the fix.
_HINTS = {
    r"quota(?! project)": "The project has insufficient quota. Request more, or change --zone or --type.",
    r"capacity|resource_pool_exhausted|enough resources|stockout": (
        "The zone has no capacity for this type. Try again later, or change --zone or --type."
    ),
    r"already.exists": "The instance name is already in use. Pass a different --name.",
}


class LaunchError(Exception):
    """A failure that the user can fix, printed without a traceback."""


def format_command(arguments: list[str]) -> str:
    """Return `gcloud ARGUMENTS`, quoted for a shell."""
    return shlex.join(["gcloud", *arguments])


def run_command(arguments: list[str]) -> str:
    """Run `gcloud ARGUMENTS` and return its standard output.

    Raises:
        LaunchError: gcloud is not installed, or failed.
    """
    executable = shutil.which("gcloud")
    if executable is None:
        raise LaunchError("gcloud is not on PATH. Install the Google Cloud CLI and run `gcloud auth login`.")
    # The output is captured, so an interactive prompt would block invisibly.
    result = subprocess.run(
        [executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode == 0:
        return result.stdout
    hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, result.stderr, re.I)), "")
    raise LaunchError(f"Command failed: {format_command(arguments)}\n{result.stderr.strip()}\n{hint}".strip())
