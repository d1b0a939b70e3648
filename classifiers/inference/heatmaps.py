"""Heatmaps that show which parts of an image support a class, and overlays that display them."""

import math
import random
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import nn

from classifiers.data.images import Picture
from classifiers.data.images.render import scaled
from classifiers.data.transforms.geometry import EvalTransform
from classifiers.modeling import ClassificationNet
from classifiers.modeling.attribution import attribute
from classifiers.modeling.feature_maps import Layouts
from classifiers.utils.errors import require
from classifiers.utils.sizes import shape_of

# The lowest value of a pixel inside the crop. The value 0 is reserved for pixels outside it.
_MIN_HEAT = 1e-6
_OUTSIDE_BRIGHTNESS = 0.3
_SATURATION = 0.3  # the image is desaturated, so that its colours are not mistaken for heat
# Red, green, blue and opacity, at even steps of heat from 0 to 1.
_COLOURS = (
    (90, 20, 160, 0),
    (130, 20, 170, 80),
    (225, 40, 80, 130),
    (255, 140, 0, 155),
    (255, 245, 60, 170),
)


def explain(
    model: nn.Module,
    picture: Picture,
    transform: Any,
    target: int | None = None,
    max_side: int | None = None,
    num_classes: int | None = None,
    layouts: Layouts | None = None,
) -> np.ndarray:
    """Computes how much each pixel of the upright picture supports a class.

    Args:
        transform: the `EvalTransform` that makes the network's input.
        target: the class number. By default, it is the likeliest class.
        max_side: the longest side of the map. By default, the map has the picture's size.
        num_classes: the number of logits that stand for a class. By default, all do.
        layouts: an empty dict, which saves time if it is passed again for further images.

    Returns:
        A float32 array of height x width, from 0 to 1. Only pixels outside the crop are exactly 0.

    Raises:
        UserError: the model is not a `ClassificationNet`, or the transform is a custom one.
    """
    require(
        isinstance(model, ClassificationNet),
        f"Only a ClassificationNet gives heatmaps, and the model is a {type(model).__name__}.",
    )
    require(
        type(transform) is EvalTransform,
        "A heatmap cannot be laid back over the picture through a custom transform. It needs "
        "dataloader.test.dataset.transform to be an EvalTransform.",
    )
    assert isinstance(model, ClassificationNet)
    width, height = _limited_size(picture, max_side)
    image = np.empty((3, *shape_of(transform.size)), np.uint8)
    transform.draw(picture, 0, image)
    cells = attribute(model, torch.from_numpy(image), target, num_classes, layouts).numpy()

    # The crop's box in the picture was resized to fill this window of the network's input.
    rows, columns = transform.window(picture, image).shape[1:]
    box = transform.crop(*picture.size, random.Random(0)).box
    left, right = _pixels(box[0], box[2], width / picture.size[0], width)
    top, bottom = _pixels(box[1], box[3], height / picture.size[1], height)
    down = _interpolation(cells.shape[0], image.shape[1], rows, bottom - top)
    across = _interpolation(cells.shape[1], image.shape[2], columns, right - left)
    heat = np.zeros((height, width), np.float32)
    inside_crop = heat[top:bottom, left:right]
    np.matmul(down @ cells, across.T, out=inside_crop)
    if (peak := inside_crop.max()) > 0:
        inside_crop /= peak
    np.maximum(inside_crop, _MIN_HEAT, out=inside_crop)
    return heat


def overlay(picture: Picture, heat: np.ndarray, max_side: int | None = None) -> Image.Image:
    """Draws a heatmap over the upright picture.

    High values go from purple to yellow, and the area outside the crop is darkened.

    Args:
        heat: the result of `explain`, at any size.
        max_side: the longest side of the result. A smaller picture is not enlarged.
    """
    size = _limited_size(picture, max_side)
    pixels = scaled(picture.legible(), max(size) / max(picture.size))
    image = ImageEnhance.Color(Image.fromarray(pixels)).enhance(_SATURATION)
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(heat.shape, pixels.shape)
    )
    # Level 0 is outside the crop, and the other levels go from cold to hot.
    levels = Image.fromarray(np.ceil(heat[np.ix_(rows, columns)] * 255).astype(np.uint8))
    steps = np.linspace(1, 255, len(_COLOURS))
    palette = np.stack([np.interp(range(256), steps, part) for part in zip(*_COLOURS)], 1)
    palette[0] = 0, 0, 0, 255 * (1 - _OUTSIDE_BRIGHTNESS)
    levels.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    colours = levels.convert("RGBA")
    image.paste(colours, mask=colours)
    return image


def _limited_size(picture: Picture, max_side: int | None) -> tuple[int, int]:
    """Returns the upright picture's width and height, scaled down to fit within `max_side`."""
    require(max_side is None or max_side > 0, f"max_side must be positive, not {max_side}.")
    factor = min((max_side or math.inf) / max(picture.size), 1)
    width, height = (max(round(side * factor), 1) for side in picture.size)
    return width, height


def _pixels(start: float, end: float, factor: float, length: int) -> tuple[int, int]:
    """Converts a span of the picture to whole pixels of the map. It covers at least one pixel."""
    first = min(round(start * factor), length - 1)
    return first, max(round(end * factor), first + 1)


def _interpolation(cells: int, side: int, window: int, pixels: int) -> np.ndarray:
    """Returns a `pixels` x `cells` matrix for linear interpolation along one axis.

    The cells cover the whole `side` of the network's input, but the pixels cover only the `window`
    in its middle.
    """
    places = (side - window) // 2 + (np.arange(pixels) + 0.5) * window / pixels
    places = (places * cells / side - 0.5).clip(0, cells - 1).astype(np.float32)
    return (1 - abs(places[:, None] - np.arange(cells, dtype=np.float32))).clip(0)
