"""The geometry of evaluation: which part of an image is shown, and where in the output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .picture import Picture
from .render import Crop

# An image is decoded at no less than this many times the output's size. Published accuracies come
# from full decodes, and this stays close to them.
OVERSAMPLING = 2


class Framing(NamedTuple):
    """Resizes an image until it just covers `resize`, and takes the centre of the shape `size`.

    Attributes:
        size, resize: each a height and a width.
        squash: resize to exactly `resize`, without keeping the aspect ratio.
        pad: fit the whole image into `size` instead, with a black border.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    squash: bool
    pad: bool

    def crop(self, width: int, height: int) -> Crop:
        """Returns the part of an upright image of this size that is shown."""
        (rows, columns), resized = self.size, self._resized(width, height)
        if self.pad or (self.squash and resized[0] <= columns and resized[1] <= rows):
            return Crop((0, 0, width, height))
        (left, right), (top, bottom) = map(_centre, (width, height), resized, (columns, rows))
        return Crop((left, top, right, bottom), cut=False)

    def window(self, picture: Picture, out: np.ndarray) -> np.ndarray:
        """Returns the part of `out` that the crop goes into, and fills any border with black."""
        if self.pad:
            return centred(out, *fit_inside(picture, out.shape[1:]))
        if min(self.resize) >= min(self.size):
            return out
        (rows, columns), (width, height) = self.size, self._resized(*picture.size)
        return centred(out, min(height, rows), min(width, columns))

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        rows, columns = self.resize
        if self.squash:
            return columns, rows
        return max(columns, rows * width // height), max(rows, columns * height // width)


def fit_inside(picture: Picture, shape: Sequence[int]) -> tuple[int, int]:
    """Returns the largest height and width within `shape` that have the picture's aspect ratio."""
    width, height = picture.size
    factor = min(shape[0] / height, shape[1] / width)
    return max(round(height * factor), 1), max(round(width * factor), 1)


def centred(out: np.ndarray, height: int, width: int) -> np.ndarray:
    """Fills `out` with black, and returns a view of its centre."""
    out[:] = 0
    top, left = (out.shape[1] - height) // 2, (out.shape[2] - width) // 2
    return out[:, top : top + height, left : left + width]


def _centre(length: int, resized: int, kept: int) -> tuple[float, float]:
    """Returns where the centre crop starts and ends along one axis, in the original's pixels."""
    if resized < kept:
        return 0, length
    start = round((resized - kept) / 2)
    return start * length / resized, (start + kept) * length / resized
