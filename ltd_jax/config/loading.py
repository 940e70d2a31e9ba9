"""Creating a ConfigDict: the default one, a built-in one by name, or that of a user's file."""

import inspect
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ltd_jax import user_code
from ltd_jax.config import keys
from ltd_jax.config.keys import TrackedConfig
from ltd_jax.errors import UserError, make_unknown_name_error


def default_config() -> ConfigDict:
    """The paper's data and five models. An unknown key is an error, except in `model.options`."""
    config = TrackedConfig(type_safe=False)
    for section in ("model", "data", "train", "search"):
        config[section] = TrackedConfig(type_safe=False)
    config.model.options = TrackedConfig(type_safe=False)
    for key, value in keys.DEFAULTS.items():
        set_value(config, key, value)
    keys.set_given_keys(config, ())
    config.lock()
    config.model.options.unlock()
    return config


def get_config(name: str) -> ConfigDict:
    """Load a config.

    Args:
        name: a built-in config, such as "quick", or the path of a .py file that defines `get_config`. Text
            after a colon is that function's argument or, if it takes none, names the models.

    Raises:
        UserError: the config does not exist, fails, or sets an unknown key.
    """
    path, argument = locate_config(name)
    with user_code.wrap_user_errors(f"The config {path}"):
        factory = getattr(user_code.load_file(path), "get_config", None)
        takes_argument = bool(factory and argument and inspect.signature(factory).parameters)
        file_config = factory and (factory(argument) if takes_argument else factory())
    if not isinstance(file_config, ConfigDict):
        raise UserError(
            f"{path} must define get_config(), returning ltd_jax.default_config() with its changes."
        )
    config = default_config()
    for key, value in keys.flatten_config(file_config).items():
        set_value(config, key, value)
    is_builtin = path.resolve().parent == get_builtin_config_directory().resolve()
    keys.set_given_keys(config, () if is_builtin else keys.get_given_keys(file_config))
    if argument and not takes_argument:
        config.model.name = argument
    return config


def set_value(config: ConfigDict, key: str, value: Any) -> None:
    """Assign `value`, of any type, to the dotted `key`. Raises a UserError if `key` is unknown."""
    keys.check_key(key)
    *sections, name = key.split(".")
    for section in sections:
        config = config[section]
    with config.unlocked(), config.ignore_type():
        config[name] = value


def locate_config(name: str) -> tuple[Path, str]:
    """The file that `odd`, `configs/odd.py` or `odd.py:mamba` names, and the text after the colon."""
    builtin_directory = get_builtin_config_directory()
    stem, suffix, argument = name.partition(".py:")
    # In `odd:mine.py:Gru` the file is a model's. A colon as the second character is a Windows drive's.
    if (suffix or name.endswith(".py")) and ":" not in stem[2:]:
        path = Path(stem + suffix[:-1])
        # The documented commands name configs/x.py, and must work without a checkout too.
        is_builtin = path.parent.name == "configs" and not path.parent.exists()
        return builtin_directory / path.name if is_builtin else path, argument
    stem, _, argument = name.partition(":")
    builtin_names = sorted(path.stem for path in builtin_directory.glob("*.py"))
    if stem.lower() not in builtin_names:
        raise make_unknown_name_error("config", stem, builtin_names, "Or give the path of a .py file.")
    return builtin_directory / f"{stem.lower()}.py", argument


def get_builtin_config_directory() -> Path:
    """`configs/`: inside the package once installed, and beside it in a checkout."""
    installed_directory = Path(__file__).parents[1] / "configs"
    return installed_directory if installed_directory.exists() else Path(__file__).parents[2] / "configs"
