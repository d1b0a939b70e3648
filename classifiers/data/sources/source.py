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


class Places(NamedTuple):
    """Where the bytes of some images lie, for the native pass.

    Attributes:
        table: an int64 row for each image, of the columns that `place_table` takes.
        names, base: files' paths end to end, and the folder that the relative ones start from.
        note_intact: is told the rows of `table` whose checksums were right.
    """

    table: np.ndarray
    names: bytes | np.ndarray
    base: bytes = b""
    note_intact: Callable[[np.ndarray], None] | None = None


def place_table(
    name_start: np.ndarray,
    name_end: np.ndarray,
    descriptor: np.ndarray | int = -1,
    offset: np.ndarray | int = 0,
    size: np.ndarray | int = -1,
    checksum: np.ndarray | int = -1,
) -> np.ndarray:
    """-1 stands for a file that is not open, for its whole size, and for no checksum."""
    table = np.empty((len(name_start), 6), np.int64)
    for column, values in enumerate((descriptor, name_start, name_end, offset, size, checksum)):
        table[:, column] = values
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
