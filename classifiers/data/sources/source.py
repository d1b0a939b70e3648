"""The interface that the fast path reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.data.images import Picture, open_picture
from classifiers.data.images.budget import within_budget
from classifiers.data.images.deep import IntensityRange
from classifiers.data.transforms import Transform
from classifiers.sizes import shape_of

DESCRIPTOR, NAME_START, NAME_END, OFFSET, SIZE, CHECKSUM, INFLATED = range(7)


class Places(NamedTuple):
    """Where the bytes of some images lie, for the native pass.

    Attributes:
        table: an int64 row for each image, from `place_table`.
        names, base: files' paths end to end, and the folder that the relative ones start from.
        note_intact: is told the rows of `table` whose checksums were right.
    """

    table: np.ndarray
    names: bytes | np.ndarray
    base: bytes = b""
    note_intact: Callable[[np.ndarray], None] | None = None


def place_table(name_starts: np.ndarray, name_ends: np.ndarray) -> np.ndarray:
    """For whole files. -1 stands for a file that is not open, for its size, and for no checksum.

    With an `INFLATED` size, a row is an entry of a zip archive, whose header is at `OFFSET`.
    """
    table = np.full((len(name_starts), INFLATED + 1), -1, np.int64)
    table[:, NAME_START], table[:, NAME_END], table[:, OFFSET] = name_starts, name_ends, 0
    return table


class ImageSource(Dataset):
    """Subclasses set `classes` and `labels`, and implement `read` and `path`.

    Both are called from several threads at once. A source is also an ordinary torch dataset, whose
    `transform` may be any callable that takes a Pillow image.
    """

    classes: list[str]
    labels: np.ndarray  # a class number for each image; for `multi_label`, a row of 0s and 1s
    task: str = SINGLE_LABEL
    transform: Transform | Callable | None = None
    intensity_range: IntensityRange = None  # in which `open` gives images of more than 8 bits

    @property
    def range_in_use(self) -> IntensityRange:
        own = self.transform.intensity_range if isinstance(self.transform, Transform) else None
        return own or self.intensity_range

    def read(self, index: int) -> bytes:
        """The encoded image. Raises `OSError` if it is not to be had."""
        raise NotImplementedError

    def path(self, index: int) -> str:
        """What results call this image."""
        raise NotImplementedError

    def open(self, index: int) -> Picture:
        return open_picture(self.read(index)).ranged(self.intensity_range)

    def locate(self, indices: Sequence[int]) -> Places | None:
        """Where `open` would find these images, if it does nothing but read and decode them."""
        return None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return within_budget(self._transformed, index)

    def _transformed(self, index: int) -> tuple[Any, Any]:
        label, picture, transform = self.labels[index], self.open(index), self.transform
        label = torch.from_numpy(label.astype(np.int64)) if label.ndim else int(label)
        if isinstance(transform, Transform):
            out = np.empty((3, *shape_of(transform.size)), np.uint8)
            transform.draw(picture, int(torch.randint(2**62, ())), out)
            return torch.from_numpy(out), label
        image = Image.fromarray(picture.upright())
        return (transform(image) if transform else image), label
