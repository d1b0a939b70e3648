"""What a reading can leave unexplained. `scan` weighs these values, and only prints their text."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from classifiers.data.index.catalog import Catalog
from classifiers.utils.errors import some_of

Keys = dict[str, Any]
_FEW_IMAGES = 3  # such as a preview and a logo
_SMALL_SHARE = 0.1  # of the images that are read


@dataclass(frozen=True)
class Unexplained:
    """Something in a dataset that a reading does not account for. `str` says what it is.

    Attributes:
        choices: the keys of other readings, which may account for it.
        is_loss: whether the log mentions it when the reading is used all the same.
    """

    is_loss: ClassVar[bool] = False
    choices: tuple[Keys, ...] = field(default=(), kw_only=True)

    def casts_doubt(self, catalog: Catalog) -> bool:
        """Whether the reading that gave `catalog` needs a key because of it."""
        return True


class Reading(NamedTuple):
    catalog: Catalog
    unexplained: list[Unexplained]


@dataclass(frozen=True)
class ImagesLeftOut(Unexplained):
    """Images that the reading has no label for. A few are left out, but many stop the command."""

    is_loss = True

    count: int
    examples: tuple[str, ...]  # names of images or of their folders
    reason: str  # completes "Images that ...", as in "lie outside the class folders"

    def casts_doubt(self, catalog: Catalog) -> bool:
        few = max(_FEW_IMAGES, _SMALL_SHARE * len(catalog))
        return self.count > min(few, len(catalog))

    def __str__(self) -> str:
        return (
            f"Images that {self.reason} ({self.count:,}) are left out: {some_of(self.examples, 3)}."
        )


@dataclass(frozen=True)
class UnusedLabels(Unexplained):
    """A file that looks like labels. It contradicts the reading, or it cannot be read."""

    explanation: str  # whole sentences that name the file

    def __str__(self) -> str:
        return self.explanation


@dataclass(frozen=True)
class NotClasses(Unexplained):
    """Folders that seem only to store the images, such as `part_1` and `part_2`, or `images`."""

    folder: str
    names: tuple[str, ...]
    notes: tuple[str, ...] = ()  # sentences on files that may hold the labels, but are not read

    def __str__(self) -> str:
        advice = (
            "Labels can also come from a table, such as labels.csv with the columns path,label."
        )
        return f"The folders in {self.folder} do not look like classes: {some_of(self.names)}. " + (
            " ".join(self.notes) or advice
        )


@dataclass(frozen=True)
class Masks(Unexplained):
    """Files among the photos of a class that seem to be masks of them."""

    example: str

    def __str__(self) -> str:
        return f"The class folders hold files that look like masks, such as {self.example}."


@dataclass(frozen=True)
class InnerFolders(Unexplained):
    """Class folders that hold only further folders, which may be the real classes."""

    folder: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"In {self.folder}, some folders hold only further folders, so the outer or the inner "
            f"ones may be the classes: {some_of(self.names)}."
        )


@dataclass(frozen=True)
class UnlabelledFolders(Unexplained):
    """Folders among the classes whose names say that their images have no label."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"These folders may hold images that belong to no class: {some_of(self.names)}."


@dataclass(frozen=True)
class AlikeFolders(Unexplained):
    """Class folders whose names differ only in case, spacing or the width of their letters."""

    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"The folders {' and '.join(map(repr, self.names))} may be one class or several."


@dataclass(frozen=True)
class SharedImages(Unexplained):
    """Many files that lie in several class folders, as if images had several labels."""

    example: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"Many images lie in several class folders, such as {' and '.join(self.example)}. They "
            "may have several labels, or count once for each class."
        )
