"""The archive that an instance unpacks: ltd-jax in package/, its lock in lock/, user files in files/."""

import os
import re
import tarfile
from pathlib import Path
from typing import NamedTuple

from gcloud import LaunchError

CHECKOUT_DIRECTORY = Path(__file__).resolve().parent.parent
LOCK_PATH = CHECKOUT_DIRECTORY / "uv.lock"
# Only the inputs of the wheel, because a checkout may also contain results and secrets.
_BUILD_INPUTS = ["pyproject.toml", "README.md", "LICENSE", "ltd_jax", "configs"]

# Path inside the archive -> local file or directory.
type Members = dict[str, Path]


class Package(NamedTuple):
    source: str  # A URL, or a path inside the archive.
    members: Members


def resolve_package(install: str | None) -> Package:
    """Return the ltd-jax package that `--install` names. None selects this checkout.

    Raises:
        LaunchError: The checkout is incomplete, or `install` is neither a wheel nor a Git URL with a ref.
    """
    if install is None:
        if missing_names := [name for name in _BUILD_INPUTS if not (CHECKOUT_DIRECTORY / name).exists()]:
            raise LaunchError(
                f"{CHECKOUT_DIRECTORY} is not a checkout: {missing_names[0]} is missing. Pass --install."
            )
        return Package("package", {f"package/{name}": CHECKOUT_DIRECTORY / name for name in _BUILD_INPUTS})
    if re.fullmatch(r"git\+https://[^/\s]+/\S+@\S+|https://\S+\.whl", install):
        return Package(install, {})
    wheel_path = Path(install).expanduser()
    if wheel_path.suffix == ".whl" and wheel_path.is_file():
        return Package(f"package/{wheel_path.name}", {f"package/{wheel_path.name}": wheel_path})
    raise LaunchError(
        f"Invalid --install={install}: expected an existing wheel or git+https://HOST/PATH@REF."
    )


def get_lock_members() -> Members:
    """Return the files that `uv export` reads, or none if the launchers were copied out of their checkout."""
    paths = [LOCK_PATH, CHECKOUT_DIRECTORY / "pyproject.toml"]
    return {f"lock/{path.name}": path for path in paths} if all(map(Path.exists, paths)) else {}


def find_python_files(study_arguments: list[str]) -> list[str]:
    """Return the Python files in flag values such as `mine.py:Gru,lstm`."""
    values = [
        argument.partition("=")[2] if argument.startswith("--") else argument for argument in study_arguments
    ]
    names = [item.partition(":")[0].strip() for value in values for item in value.split(",")]
    return [name for name in names if name.endswith(".py")]


def get_user_members(names: list[str]) -> Members:
    """Return the files `names` under their relative paths, so that the study's arguments stay valid.

    Raises:
        LaunchError: A file is missing, or is outside the current directory.
    """
    members = {}
    for name in names:
        path = Path(name)
        if path.is_absolute() or ".." in path.parts or name.startswith("~"):
            raise LaunchError(
                f"The path {name} would not resolve on the instance. Launch from a directory that "
                "contains it, and pass a relative path without '..'."
            )
        if not path.exists():
            raise LaunchError(f"{name} does not exist in {os.getcwd()}.")
        # A built-in config may read other files in its directory.
        if path.parent.resolve() == CHECKOUT_DIRECTORY / "configs":
            path = path.parent
        members[f"files/{path.as_posix()}"] = path
    return members


def write_archive(archive_path: Path, members: Members) -> None:
    """Write `members` to a .tar.gz file, without bytecode and Git directories.

    Raises:
        LaunchError: A member cannot be read, or the archive cannot be written.
    """

    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in ("__pycache__", ".git") else member

    try:
        with tarfile.open(archive_path, "w:gz", dereference=True) as archive:
            for name, path in members.items():
                archive.add(path, name, filter=filter_member)
    except OSError as error:
        raise LaunchError(f"Cannot archive {error.filename or archive_path}: {error.strerror}.") from None
