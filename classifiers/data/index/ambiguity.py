"""The error for a dataset that can be read in more than one way."""

from collections.abc import Iterable, Mapping
from typing import Any

from classifiers.utils.errors import UserError


class Ambiguous(UserError):
    """The data does not settle how it is to be read, but a key would.

    `scan` tries each choice, and lists those that work with their classes and counts. So `cause`
    is a sentence or two about the data, and names no key.

    Attributes:
        choices: the keys of each possible reading, the likeliest first, such as
            `[{"label_separator": ","}, {"multi_label": False}]`. They are fields of `ReadOptions`,
            to be added to the stated ones, or `root`, with the full path of a table or a folder.
    """

    def __init__(self, cause: str, choices: Iterable[Mapping[str, Any]] = ()) -> None:
        super().__init__(cause)
        self.choices = [dict(keys) for keys in choices]


class UnlabelledImages(Ambiguous):
    """There are images, but neither class folders nor any file that looks like labels."""
