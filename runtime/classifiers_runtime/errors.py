"""The errors that a user can fix."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix.

    Attributes:
        python_message: the message for a caller in Python, if the usual one names a command's
            options.
    """

    python_message: str | None = None


class UnreadableImage(UserError, OSError):
    """An image file cannot be read or decoded. The message says why."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def install_hint(extra: str, packages: str) -> str:
    """Says how to install an extra. A name that starts with `runtime:` is one of the runtime's."""
    folder, _, name = extra.rpartition(":")
    project = f"./{folder}" if folder else "."
    return (
        f"`pip install '{project}[{name}]'` in a clone of classifiers, or `pip install {packages}`"
    )


def import_extra(module: str, extra: str, packages: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{module} is not installed: {install_hint(extra, packages)}.") from error
