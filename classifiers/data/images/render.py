"""Crops and resizes a picture, decoding as little of it as possible."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from classifiers.data.images import extension
from classifiers.data.images.picture import ORIENTATIONS, Picture, turn_upright

if TYPE_CHECKING:
    import classifiers.data.images._resize as kernel
else:
    kernel = extension.load()  # or None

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


def render(
    picture: Picture,
    crop: Crop,
    out: np.ndarray,
    interpolation: str = "bilinear",
    oversampling: int = 1,
) -> None:
    """Writes the resized crop into `out`, a 3 x h x w uint8 array.

    The picture may be decoded at a reduced scale, but at no less than `oversampling` times the size
    of the output.
    """
    if picture.orientation == 1:
        render_stored(picture, crop, out, interpolation, oversampling)
        return
    shape = (3, out.shape[2], out.shape[1]) if picture.orientation > 4 else out.shape
    stored = np.empty(shape, np.uint8)
    unturned = Crop(stored_box(picture, crop.box), False, crop.cut)
    render_stored(picture, unturned, stored, interpolation, oversampling)
    upright = turn_upright(stored.transpose(1, 2, 0), picture.orientation).transpose(2, 0, 1)
    out[:] = upright[:, :, ::-1] if crop.flip else upright


def scaled(picture: Picture, factor: float, interpolation: str = "bilinear") -> np.ndarray:
    """Returns the whole upright picture resized by `factor`, as an H x W x 3 array."""
    width, height = (max(1, round(side * factor)) for side in picture.size)
    out = np.empty((3, height, width), np.uint8)
    render(picture, Crop((0, 0, *picture.size)), out, interpolation, oversampling=2)
    return out.transpose(1, 2, 0)


def render_stored(
    picture: Picture, crop: Crop, out: np.ndarray, interpolation: str, oversampling: int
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
    resize(pixels, box, out, crop.flip, interpolation)


def resize(pixels: np.ndarray, box: Box, out: np.ndarray, flip: bool, interpolation: str) -> None:
    """Resizes a box of H x W x 3 `pixels` into 3 x h x w `out`, with antialiasing.

    It releases the GIL.
    """
    vectorised = interpolation in ("bilinear", "bicubic")
    if vectorised and kernel:
        kernel.resize(pixels, box, out, flip, interpolation == "bicubic")
        return
    if vectorised and box == (0, 0, pixels.shape[1], pixels.shape[0]):
        image = torch.from_numpy(np.array(pixels))[None].permute(0, 3, 1, 2)
        resized = F.interpolate(image, out.shape[1:], mode=interpolation, antialias=True)[0].numpy()
    else:
        size, method = (out.shape[2], out.shape[1]), Image.Resampling[interpolation.upper()]
        resized = np.asarray(Image.fromarray(pixels).resize(size, method, box)).transpose(2, 0, 1)
    out[:] = resized[:, :, ::-1] if flip else resized
