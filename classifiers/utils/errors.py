"""The errors that a command prints as a short message, without a traceback."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from classifiers.runtime.errors import UnreadableImage as UnreadableImage
from classifiers.runtime.errors import UserError as UserError
from classifiers.runtime.errors import import_extra as import_extra
from classifiers.runtime.errors import install_hint as install_hint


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


def user_error(message: Message) -> UserError:
    """Returns an error whose message spells any options both for a command and for Python."""
    error = UserError(spelled(message, COMMAND_LINE))
    if callable(message):
        error.python_message = message(PYTHON)
    return error


class Stopped(BaseException):
    """A signal has stopped the run on all ranks.

    It is not an `Exception`, because detectron2 would log that as a crash.
    """

    def __init__(self, number: int) -> None:
        self.number = number  # of the signal
        self.saved = ""  # where the run can be resumed from


def require(condition: object, message: Message) -> None:
    """Raises a `UserError` with this message unless `condition` is true."""
    if not condition:
        raise user_error(message)


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns " Did you mean ...?" with the closest of `choices`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Iterable[object], limit: int = 5) -> str:
    """Lists the first few names for a message, and counts the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
