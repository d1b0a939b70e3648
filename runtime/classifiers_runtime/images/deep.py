"""Converts "deep" images, which have more than 8 bits per channel, to 8 bits.

Such an image keeps its original values until an intensity range is chosen. The range is the pair of
values that become black and white.
"""

import contextlib
import copy
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from ..errors import require
from .colour import Region, RgbView, tiles

OWN_RANGE = "image"  # the setting that uses each image's own minimum and maximum
Span = tuple[float, float]
IntensityRange = Span | str | None
GivenRange = Sequence[float] | str | None  # as written in a config
_BITS_PER_SAMPLE_TAG = 258
_SAMPLED_SIDE = 128


def as_range(value: Any) -> IntensityRange:
    """Parses an intensity range from a config or a command line. Raises `UserError` if invalid."""
    if value is None or (isinstance(value, str) and value == OWN_RANGE):
        return value
    ends = list(value) if isinstance(value, Sequence) else []
    if isinstance(value, str):  # from a command line: 0,4095
        with contextlib.suppress(ValueError):
            ends = [float(end) for end in value.strip("[]").split(",")]
    require(
        len(ends) == 2
        and all(isinstance(end, Real) and math.isfinite(end) for end in ends)
        and ends[0] < ends[1],
        f"intensity_range must be [low, high] with low < high, or {OWN_RANGE}, not {value}.",
    )
    return float(ends[0]), float(ends[1])


class Levels(NamedTuple):
    """An image's typical values, and the values that are shown as black and white.

    `low` and `high` leave out a few outliers, such as hot pixels.
    """

    low: float
    median: float
    high: float
    black: float
    white: float

    @property
    def contrast(self) -> float:
        """The fraction of the range from black to white that the image's values cover."""
        shown = min(self.high, self.white) - max(self.low, self.black)
        return max(shown, 0) / (self.white - self.black or 1)


class DeepView(RgbView):
    """A deep image, whose regions are converted to 8-bit RGB on demand.

    Attributes:
        values: the original values, as an H x W or H x W x 3 array.
        span: the smallest and the largest finite value.
        white: the value that the data type suggests for white, or None.
        range: the values that become 0 and 255.
    """

    def __init__(
        self, values: np.ndarray, alpha: np.ndarray | None = None, white: int | None = None
    ) -> None:
        self.values, self.alpha = values, alpha
        self.size = values.shape[1], values.shape[0]
        parts = (values[y0:y1, x0:x1] for x0, y0, x1, y1 in tiles((0, 0, *self.size), 1))
        ends = [(p.min(), p.max()) for p in map(_finite, parts) if p.size] or [(0, 0)]
        self.span: Span = float(np.min(ends)), float(np.max(ends))
        self.white = white or _white_level(values.dtype, *self.span)
        self.range: Span = (0, self.white) if self.white else self.span
        self._takes_high_byte = values.ndim == 3 and self.white == 65535 and values.itemsize == 2

    @classmethod
    def of_grey(cls, image: Image.Image) -> "DeepView":
        values, transparent = as_array(image), image.info.get("transparency")
        alpha = (
            (values != transparent).view(np.uint8) * np.uint8(255)
            if isinstance(transparent, int)
            else None
        )
        if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG) == (12,):
            return cls(values, alpha, 4095)
        is_16_bit = image.format == "PPM" and image.mode == "I"
        return cls(values.astype(np.uint16) if is_16_bit else values, alpha)

    def ranged(self, wanted: Span | str) -> Self:
        """Returns a view of the same values with another intensity range."""
        view = copy.copy(self)
        view.range = self.span if isinstance(wanted, str) else wanted
        view._takes_high_byte = False
        return view

    def levels(self) -> Levels:
        rows, columns = (-(-side // _SAMPLED_SIDE) for side in self.values.shape[:2])
        sample = _finite(self.values[::rows, ::columns]).astype(float)
        low, median, high = np.quantile(sample if sample.size else 0, (0.001, 0.5, 0.999))
        return Levels(float(low), float(median), float(high), *self.range)

    def _brightness(self, values: np.ndarray) -> np.ndarray:
        """Maps values to the scale from 0, which is black, to 1."""
        low, high = self.range
        return ((values - low) / (high - low or 1)).clip(0, 1)

    def _tile(self, box: Region) -> Image.Image:
        where = np.s_[box[1] : box[3], box[0] : box[2]]
        if self._takes_high_byte:  # as Pillow reads 16-bit colour
            levels = self.values[where] >> 8
        else:
            values = np.nan_to_num(self.values[where].astype(np.float32), posinf=0, neginf=0)
            levels = np.rint(self._brightness(values) * 255)
        tile = Image.fromarray(levels.astype(np.uint8))
        if self.alpha is not None:
            tile.putalpha(Image.fromarray(self.alpha[where]))
        return tile


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def as_array(image: Image.Image) -> np.ndarray:
    """Returns the same as `np.array(image)`, without the two temporary copies that it makes."""
    corner = np.asarray(image.crop((0, 0, 1, 1)))
    values = np.empty((image.height, image.width, *corner.shape[2:]), corner.dtype.name)
    for x0, y0, x1, y1 in tiles((0, 0, *image.size), 1):
        values[y0:y1, x0:x1] = np.asarray(image.crop((x0, y0, x1, y1)))
    return values


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)] if values.dtype.kind == "f" else values


def _white_level(dtype: np.dtype, low: float, high: float) -> int | None:
    """Returns the smallest usual white level (1, 255 or 65535) that fits the values, or None.

    uint16 always gets 65535. For other types, the level is inferred from the values.
    """
    if dtype.kind != "f":
        ranges = [65535] if dtype.name == "uint16" else [255, 65535]
        return next((n for n in ranges if low >= 0 and high <= n), None)
    slack = 0.25  # resampling overshoots a little
    white = next((n for n in (1, 255, 65535) if low >= -slack * n and high <= n + slack * n), None)
    would_be_black = white and low < high and (high < white / 64 or low < -high / 2)
    return None if would_be_black else white
