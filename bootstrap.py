"""Synchronize the virtual environment .venv with uv.lock, then run ltd-jax or the tests in it.

python bootstrap.py run --config=quick      any flags of ltd_jax.main
python bootstrap.py test                    any flags of pytest
python bootstrap.py --extras=cuda12 run --config=paper
"""

import argparse
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parent
VENV_DIRECTORY = PROJECT_DIRECTORY / ".venv"
UV_DIRECTORY = PROJECT_DIRECTORY / ".uv"
# Not the latest Python, because Grain has no build for it yet.
PYTHON_VERSION = (PROJECT_DIRECTORY / ".python-version").read_text().strip()


def get_executable(venv_directory: Path, name: str) -> Path:
    """Return the path of the program `name` in a virtual environment."""
    return venv_directory / (f"Scripts/{name}.exe" if os.name == "nt" else f"bin/{name}")


def run_installer(name: str, *arguments: object, check: bool = True) -> bool:
    """Run the program `name` from UV_DIRECTORY on this project, and return whether it succeeded.

    With `check`, a failure exits. Without it, the program's errors are discarded.
    """
    command = [str(argument) for argument in (get_executable(UV_DIRECTORY, name), *arguments, "--quiet")]
    environment = {**os.environ, "UV_PROJECT_ENVIRONMENT": str(VENV_DIRECTORY)}
    stderr = None if check else subprocess.DEVNULL
    result = subprocess.run(command, cwd=PROJECT_DIRECTORY, env=environment, stdout=sys.stderr, stderr=stderr)
    if check and result.returncode:
        sys.exit(f"Installation failed: {' '.join(command)}\nThe output above gives the cause.")
    return result.returncode == 0


def has_compatible_venv() -> bool:
    """Return whether VENV_DIRECTORY has an interpreter of PYTHON_VERSION."""
    config_path = VENV_DIRECTORY / "pyvenv.cfg"
    if not (config_path.exists() and get_executable(VENV_DIRECTORY, "python").exists()):
        return False
    return bool(re.search(rf"^version(_info)? = {PYTHON_VERSION}\b", config_path.read_text(), re.MULTILINE))


def sync_venv(extras: list[str]) -> None:
    """Install the locked dependencies of the project and of `extras`. Needs no network if none is missing."""
    if not get_executable(UV_DIRECTORY, "uv").exists():
        venv.create(UV_DIRECTORY, clear=True, with_pip=True)
        run_installer("python", "-m", "pip", "install", "uv")
    # `uv sync` would delete an environment of another Python version, and the user's files in it.
    if not has_compatible_venv():
        run_installer("uv", "venv", "--allow-existing", "--seed", "--python", PYTHON_VERSION, VENV_DIRECTORY)
    python_flag = f"--python={get_executable(VENV_DIRECTORY, 'python')}"
    # --inexact keeps the packages of other extras, and those that the user installed.
    sync_arguments = ["sync", "--locked", "--inexact", python_flag, *(f"--extra={name}" for name in extras)]
    # Checked first, because --compile-bytecode takes a second even when nothing has changed.
    if not run_installer("uv", *sync_arguments, "--check", "--offline", check=False):
        print(f"Installing into {VENV_DIRECTORY}.", file=sys.stderr)
        run_installer("uv", *sync_arguments, "--compile-bytecode")
    if "tpu" in extras:
        # uv.lock excludes libtpu (see pyproject.toml). The locked JAX pins its version.
        constraints_path = UV_DIRECTORY / "constraints.txt"
        run_installer("uv", "export", "--frozen", "--no-emit-project", f"--output-file={constraints_path}")
        constraint_flag = f"--constraint={constraints_path.as_uri()}"
        run_installer("uv", "pip", "install", "--no-config", python_flag, constraint_flag, "jax[tpu]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--extras",
        default="",
        help="comma-separated: cuda12, cuda13, tpu, torch, equinox, transformers, gcs, ray, tfds, peers",
    )
    parser.add_argument("command", choices=["run", "test"])
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    is_test = arguments.command == "test"
    sync_venv([*filter(None, arguments.extras.split(",")), *(["test"] if is_test else [])])
    if is_test:
        os.chdir(PROJECT_DIRECTORY)
    module_arguments = ["pytest", "--numprocesses=3", "--dist=worksteal"] if is_test else ["ltd_jax.main"]
    python = get_executable(VENV_DIRECTORY, "python")
    # Replacing this process delivers Ctrl-C and SIGTERM directly to the study.
    os.execv(python, [str(python), "-m", *module_arguments, *arguments.flags])


if __name__ == "__main__":
    main()
