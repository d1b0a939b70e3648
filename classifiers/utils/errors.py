"""The errors that a command prints as a short message, without a traceback."""

import difflib
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Spelling:
    """How an interface spells the options that error messages mention."""

    overwrite: str
    resume: str
    output_dir: str
    root: str
    aim: str
    classes: str
    coverage: str
    proposals: str
    html: str
    json: str


COMMAND_LINE = Spelling(
    overwrite="--overwrite",
    resume="--resume",
    output_dir="train.output_dir",
    root="dataloader.train.dataset.root=PATH",
    aim="--aim",
    classes="--class",
    coverage="--coverage",
    proposals="--corrections",
    html="--html",
    json="--json",
)
PYTHON = Spelling(
    overwrite="overwrite=True",
    resume="resume=True",
    output_dir="output_dir",
    root="root=PATH",
    aim="aim=",
    classes="classes=",
    coverage="coverage=",
    proposals="proposals=",
    html="html=",
    json="json=",
)
# A message that mentions an option is a function, such as `lambda say: f"Add {say.overwrite}."`.
Message = str | Callable[[Spelling], str]


def spelled(message: Message, spelling: Spelling) -> str:
    return message(spelling) if callable(message) else message


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix.

    Attributes:
        python_message: the message for a caller in Python, if it mentions options.
    """

    python_message: str | None = None

    def __init__(self, message: Message = "") -> None:
        super().__init__(spelled(message, COMMAND_LINE))
        if callable(message):
            self.python_message = message(PYTHON)


class UnreadableImage(UserError, OSError):
    """An image file cannot be read or decoded. The message says why."""


class Stopped(BaseException):
    """A signal has stopped the run on all ranks.

    It is not an `Exception`, because detectron2 would log that as a crash.
    """

    def __init__(self, number: int) -> None:
        self.number = number  # of the signal
        self.saved = ""  # where the run can be resumed from


def require(condition: object, message: Message) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean ...?" with the closest of `choices`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """Lists the first few names for a message, and counts the rest."""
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
