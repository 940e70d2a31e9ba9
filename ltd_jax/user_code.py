"""Loading a user's config, task or model, and reporting the errors that it raises."""

import contextlib
import importlib
import inspect
import site
import sys
import sysconfig
import threading
import traceback
import types
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ltd_jax.errors import UserError

_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parent),
)
_EXTRAS = ("torch", "equinox", "transformers")  # Each installs the package of its name.
_import_lock = threading.RLock()
_installed_modules: dict[str, types.ModuleType] = {}  # Those of the latest scope, which are in sys.modules.


@dataclass(eq=False)
class ImportScope:
    """The helper modules that one load of a user's code imports from its directory, at any time.

    Each load imports them again, so that a notebook sees their edits and two directories may share a name.
    """

    directory: Path
    modules: dict[str, types.ModuleType] = field(default_factory=dict)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make `directory` importable during the block, and record the modules imported from it."""
        with _import_lock, _append_to_sys_path(self.directory):
            self._install_modules()
            previous_names, previous_setting = set(sys.modules), sys.dont_write_bytecode
            sys.dont_write_bytecode = True
            try:
                yield
            finally:
                sys.dont_write_bytecode = previous_setting
                for name in set(sys.modules) - previous_names:
                    if (module := sys.modules.get(name)) and self._is_helper_module(name, module):
                        self.modules[name] = _installed_modules[name] = module

    def _is_helper_module(self, name: str, module: types.ModuleType) -> bool:
        """Whether `directory` provided the module. An installed package can also be located below it."""
        package_path = self.directory / name.partition(".")[0]
        return is_user_module(module) and Path(str(module.__file__)).with_suffix("").is_relative_to(
            package_path
        )

    def _install_modules(self) -> None:
        """Replace the previous scope's modules in `sys.modules` with this scope's."""
        for name in _installed_modules.keys() - self.modules.keys():
            del _installed_modules[name]
            sys.modules.pop(name, None)
        _installed_modules.update(self.modules)
        sys.modules.update(self.modules)


def load_definition(
    reference: Any, kind: str, reserved_names: Collection[str]
) -> tuple[str, Any, ImportScope]:
    """Load a user's function or class.

    Args:
        reference: `file.py:name`, `package.module:name`, or the object itself.
        kind: "model" or "task", for error messages.
        reserved_names: The built-in names, which the definition may not have.

    Returns:
        The definition's name, the definition, and the scope in which to call it.

    Raises:
        UserError: The import fails, or the name is undefined or reserved.
    """
    if isinstance(reference, str):
        location, _, name = reference.rpartition(":")
        is_file = location.endswith(".py")
        scope = ImportScope(Path(location).expanduser().resolve().parent if is_file else Path.cwd())
        with wrap_user_errors(f"Importing {location}"), _append_to_sys_path(Path.cwd()):
            module = load_file(Path(location), scope) if is_file else importlib.import_module(location)
        if not hasattr(module, name):
            raise UserError(f"{location} defines no {name!r}. Name the {kind} as {location}:NAME.")
        definition = getattr(module, name)
    else:
        name, definition = getattr(reference, "__name__", ""), reference
        if not name.isidentifier():
            raise UserError(f"The {kind} {reference!r:.80} has no name. Pass a named function or a class.")
        scope = ImportScope(_find_source_directory(reference))
    if name in reserved_names:
        raise UserError(f"Your {kind} is called {name}, as a built-in one is. Rename it to tell them apart.")
    return name, definition, scope


def load_file(path: Path, scope: ImportScope | None = None) -> types.ModuleType:
    """Execute the file `path` as a new module. Python's bytecode cache can miss an edit within a second."""
    if not path.expanduser().is_file():
        raise UserError(f"There is no file {path}. Relative paths start from {Path.cwd()}.")
    path = path.expanduser().resolve()
    module = types.ModuleType(f"ltd_user_{zlib.crc32(bytes(path)):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with (scope or ImportScope(path.parent)).activate():
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _find_source_directory(definition: Any) -> Path:
    """The directory of the file that defines a function or class, or in a notebook the working directory."""
    for member in (definition, *getattr(definition, "__dict__", {}).values()):
        if inspect.isfunction(member) and (code := getattr(inspect.unwrap(member), "__code__", None)):
            path = Path(code.co_filename)
            if not code.co_filename.startswith(_LIBRARY_DIRECTORIES) and path.is_file():
                return path.resolve().parent
    return Path.cwd()


@contextlib.contextmanager
def _append_to_sys_path(directory: Path) -> Iterator[None]:
    sys.path.append(str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))


@contextlib.contextmanager
def wrap_user_errors(description: str, scope: ImportScope | None = None) -> Iterator[None]:
    """Run user code in `scope`. Its error becomes the UserError "`description` failed at FILE, line N"."""
    try:
        with scope.activate() if scope else contextlib.nullcontext():
            yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [
            frame for frame in frames if not frame.filename.startswith((*_LIBRARY_DIRECTORIES, "<"))
        ]
        location = f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        cause = str(error).strip().split("\n")[0]
        if isinstance(error, ModuleNotFoundError) and (package := str(error.name).split(".")[0]) in _EXTRAS:
            cause += f". {describe_missing_extra(package)}"
        raise UserError(f"{description} failed{location}: {type(error).__name__}: {cause}") from error


def describe_missing_extra(extra: str) -> str:
    """The sentence that tells the user how to install the optional dependencies `extra`."""
    return f'Install ltd-jax with its {extra} extra: in its directory, run pip install ".[{extra}]".'


def is_user_module(module: types.ModuleType | None) -> bool:
    """Whether `module` is outside the standard library, the installed packages and ltd-jax."""
    filename = getattr(module, "__file__", None)
    if filename is None:
        return getattr(module, "__name__", None) == "__main__"
    return not filename.startswith(_LIBRARY_DIRECTORIES)
