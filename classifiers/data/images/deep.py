"""Images of more than 8 bits a channel, which keep their values until a range is chosen."""

import copy
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from classifiers.data.images.colour import Region, RgbView, tiles
from classifiers.errors import require

OWN_RANGE = "image"
Span = tuple[float, float]
IntensityRange = Span | str | None
GivenRange = Sequence[float] | str | None  # as a config has it
_BITS_PER_SAMPLE_TAG = 258
_SAMPLED_SIDE = 128


def as_range(value: Any) -> IntensityRange:
    if value is None or (isinstance(value, str) and value == OWN_RANGE):
        return value
    ends = list(value) if isinstance(value, Sequence) else []
    require(
        len(ends) == 2
        and all(isinstance(end, Real) and math.isfinite(end) for end in ends)
        and ends[0] < ends[1],
        f"intensity_range must be [low, high] with low < high, or {OWN_RANGE}, not {value}.",
    )
    return float(ends[0]), float(ends[1])


class Levels(NamedTuple):
    """An image's values, and the range in which they are shown. `low` and `high` leave out a few
    outliers, such as hot pixels."""

    low: float
    median: float
    high: float
    black: float
    white: float

    @property
    def contrast(self) -> float:
        """The share of the grey levels that it gets."""
        shown = min(self.high, self.white) - max(self.low, self.black)
        return max(shown, 0) / (self.white - self.black or 1)


class DeepView(RgbView):
    """H x W or H x W x 3 `values`.

    Attributes:
        span: the least and the greatest finite value.
        white: the value that its type suggests for white, if any does.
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
        values, key = as_array(image), image.info.get("transparency")
        alpha = (values != key).view(np.uint8) * np.uint8(255) if isinstance(key, int) else None
        if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG) == (12,):
            return cls(values, alpha, 4095)
        is_16_bit = image.format == "PPM" and image.mode == "I"
        return cls(values.astype(np.uint16) if is_16_bit else values, alpha)

    def ranged(self, wanted: Span | str) -> "DeepView":
        view = copy.copy(self)
        view.range = self.span if isinstance(wanted, str) else wanted
        view._takes_high_byte = False
        return view

    def levels(self) -> Levels:
        rows, columns = (-(-side // _SAMPLED_SIDE) for side in self.values.shape[:2])
        sample = _finite(self.values[::rows, ::columns]).astype(float)
        low, median, high = np.quantile(sample if sample.size else 0, (0.001, 0.5, 0.999))
        return Levels(float(low), float(median), float(high), *self.range)

    def _tile(self, box: Region) -> Image.Image:
        where, (low, high) = np.s_[box[1] : box[3], box[0] : box[2]], self.range
        if self._takes_high_byte:  # as Pillow reads 16-bit colour
            levels = self.values[where] >> 8
        else:
            values = np.nan_to_num(self.values[where].astype(np.float32), posinf=0, neginf=0)
            levels = np.rint(((values - low) / (high - low or 1)).clip(0, 1) * 255)
        tile = Image.fromarray(levels.astype(np.uint8))
        if self.alpha is not None:
            tile.putalpha(Image.fromarray(self.alpha[where]))
        return tile


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def as_array(image: Image.Image) -> np.ndarray:
    """`np.array(image)`, without its two further copies."""
    corner = np.asarray(image.crop((0, 0, 1, 1)))
    values = np.empty((image.height, image.width, *corner.shape[2:]), corner.dtype.name)
    for x0, y0, x1, y1 in tiles((0, 0, *image.size), 1):
        values[y0:y1, x0:x1] = np.asarray(image.crop((x0, y0, x1, y1)))
    return values


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)] if values.dtype.kind == "f" else values


def _white_level(dtype: np.dtype, low: float, high: float) -> int | None:
    """The least usual range that holds the values. Only 16 unsigned bits state their own."""
    if dtype.kind != "f":
        ranges = [65535] if dtype.name == "uint16" else [255, 65535]
        return next((n for n in ranges if low >= 0 and high <= n), None)
    slack = 0.25  # resampling overshoots a little
    white = next((n for n in (1, 255, 65535) if low >= -slack * n and high <= n + slack * n), None)
    would_be_black = white and low < high and (high < white / 64 or low < -high / 2)
    return None if would_be_black else white
