"""Crops and resizes a picture, decoding as little of it as possible."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from .picture import ORIENTATIONS, Picture, turn_upright

Box = tuple[float, float, float, float]  # left, top, right, bottom

# Each filter, with how far it reaches in output pixels.
FILTERS = {"nearest": 1, "bilinear": 1, "bicubic": 2, "lanczos": 3}


class Crop(NamedTuple):
    """A box in the upright picture, and whether to flip it horizontally.

    With `cut`, the result is that of "crop, then resize": the filter sees nothing outside the box.
    Otherwise the result is that of "resize, then crop".
    """

    box: Box
    flip: bool = False
    cut: bool = True


def stored_box(picture: Picture, box: Box) -> Box:
    """Maps a box in the upright picture to the same area before EXIF rotation."""
    transpose, mirror, flip_vertically = ORIENTATIONS[picture.orientation]
    (left, top, right, bottom), (width, height) = box, picture.size
    if mirror:
        left, right = width - right, width - left
    if flip_vertically:
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if transpose else (left, top, right, bottom)


@dataclass(frozen=True)
class Renderer:
    """Draws crops of pictures, with a function that takes the arguments of `pillow_resize`."""

    resize: Callable[[np.ndarray, Box, np.ndarray, bool, str], None]

    def render(
        self,
        picture: Picture,
        crop: Crop,
        out: np.ndarray,
        interpolation: str = "bilinear",
        oversampling: int = 1,
    ) -> None:
        """Writes the resized crop into `out`, a 3 x h x w uint8 array.

        The picture may be decoded at a reduced scale, but at no less than `oversampling` times the
        size of the output.
        """
        if picture.orientation == 1:
            self.render_stored(picture, crop, out, interpolation, oversampling)
            return
        shape = (3, out.shape[2], out.shape[1]) if picture.orientation > 4 else out.shape
        stored = np.empty(shape, np.uint8)
        unturned = Crop(stored_box(picture, crop.box), False, crop.cut)
        self.render_stored(picture, unturned, stored, interpolation, oversampling)
        upright = turn_upright(stored.transpose(1, 2, 0), picture.orientation).transpose(2, 0, 1)
        out[:] = upright[:, :, ::-1] if crop.flip else upright

    def render_stored(
        self, picture: Picture, crop: Crop, out: np.ndarray, interpolation: str, oversampling: int
    ) -> None:
        """Like `render`, for a box of the picture as stored, which it does not turn upright."""
        left, top, right, bottom = crop.box
        step_x, step_y = (right - left) / out.shape[2], (bottom - top) / out.shape[1]
        reduction = picture.reduction(min(step_x, step_y) / oversampling)
        margin = 0 if crop.cut else FILTERS[interpolation] * max(step_x, step_y, 1)
        x0, y0 = int(max(left - margin, 0) / reduction), int(max(top - margin, 0) / reduction)
        x1 = math.ceil(min(right + margin, picture.width) / reduction)
        y1 = math.ceil(min(bottom + margin, picture.height) / reduction)
        pixels = picture.region((x0, y0, x1, y1), reduction)
        # The box keeps its fractions: rounding it at a reduced scale would shift the picture.
        box = (
            left / reduction - x0,
            top / reduction - y0,
            right / reduction - x0,
            bottom / reduction - y0,
        )
        self.resize(pixels, box, out, crop.flip, interpolation)


def pillow_resize(
    pixels: np.ndarray, box: Box, out: np.ndarray, flip: bool, interpolation: str
) -> None:
    """Resizes a box of H x W x 3 `pixels` into 3 x h x w `out`, with antialiasing."""
    image, (_, height, width) = Image.fromarray(pixels), out.shape
    method = Image.Resampling[interpolation.upper()]
    if interpolation in ("bilinear", "bicubic"):
        # Training's resizing does the height first, and the order decides how values are rounded.
        image = image.resize((image.width, height), method, (0, box[1], image.width, box[3]))
        box = box[0], 0, box[2], height
    resized = np.asarray(image.resize((width, height), method, box)).transpose(2, 0, 1)
    out[:] = resized[:, :, ::-1] if flip else resized
