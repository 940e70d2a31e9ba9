"""The exceptions that reach users as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """An error that the user can fix. The message names the cause and the fix."""


class TerminationRequested(BaseException):
    """Raised where work polls the stop flag. Like KeyboardInterrupt, it bypasses `except Exception`."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str], hint: str = "") -> UserError:
    """The error for a `name` of this `kind` that is not in `known_names`, suggesting the nearest one."""
    choices = list(known_names)
    matches = difflib.get_close_matches(name.lower(), choices, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return UserError(
        f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices)}. {hint}".strip()
    )
