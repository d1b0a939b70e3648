"""The errors that a command prints as a short message, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix."""


class UnreadableImage(UserError, OSError):
    """A file that gives no picture. The message says why."""


class Stopped(BaseException):
    """All ranks have agreed to stop. Not an `Exception`, which detectron2 would log as a crash."""

    def __init__(self, number: int) -> None:
        self.number = number  # of the signal
        self.saved = ""  # where the run can be resumed from


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest of `choices`, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def install_hint(extra: str, packages: str) -> str:
    return f"`pip install '.[{extra}]'` in a clone of classifiers, or `pip install {packages}`"


def import_extra(module: str, extra: str, packages: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{module} is not installed: {install_hint(extra, packages)}.") from error
