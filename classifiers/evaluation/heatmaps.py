"""Where in a picture a model saw a class, and that map laid over the picture."""

import math
import random
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import nn

from classifiers.data.images import Picture
from classifiers.data.images.render import scaled
from classifiers.data.transforms import EvalTransform
from classifiers.errors import require
from classifiers.modeling import ClassificationNet
from classifiers.modeling.attribution import attribute
from classifiers.sizes import shape_of

# The least heat of a pixel that the network saw, so that 0 is left for those that it did not.
_SEEN = 1e-6
_UNSEEN_BRIGHTNESS = 0.3
_SATURATION = 0.3  # of the picture, so that its own colours do not pass for heat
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
) -> np.ndarray:
    """How much each pixel of the upright picture speaks for a class: float32, from 0 to 1.

    Exactly 0 is for the pixels that the crop leaves out.

    Args:
        target, num_classes: as in `attribute`.
        max_side: shrink the map of a larger picture to this.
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
    width, height = _shrunk(picture, max_side)
    image = np.empty((3, *shape_of(transform.size)), np.uint8)
    transform.draw(picture, 0, image)
    cells = attribute(model, torch.from_numpy(image), target, num_classes).numpy()

    # The crop's box in the picture went to this window of the network's input.
    rows, columns = transform.window(picture, image).shape[1:]
    box = transform.crop(*picture.size, random.Random(0)).box
    left, right = _pixels(box[0], box[2], width / picture.size[0], width)
    top, bottom = _pixels(box[1], box[3], height / picture.size[1], height)
    down = _interpolation(cells.shape[0], image.shape[1], rows, bottom - top)
    across = _interpolation(cells.shape[1], image.shape[2], columns, right - left)
    heat = np.zeros((height, width), np.float32)
    seen = heat[top:bottom, left:right]
    np.matmul(down @ cells, across.T, out=seen)
    if (peak := seen.max()) > 0:
        seen /= peak
    np.maximum(seen, _SEEN, out=seen)
    return heat


def overlay(picture: Picture, heat: np.ndarray, max_side: int | None = None) -> Image.Image:
    """The upright picture, from purple to yellow where it is hot, and dark where it is unseen.

    Args:
        heat: as `explain` gives it, at any size.
        max_side: shrink a larger picture to this.
    """
    size = _shrunk(picture, max_side)
    pixels = scaled(picture.legible(), max(size) / max(picture.size))
    image = ImageEnhance.Color(Image.fromarray(pixels)).enhance(_SATURATION)
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(heat.shape, pixels.shape)
    )
    # Level 0 is unseen, and the others go from cold to hot.
    levels = Image.fromarray(np.ceil(heat[np.ix_(rows, columns)] * 255).astype(np.uint8))
    steps = np.linspace(1, 255, len(_COLOURS))
    palette = np.stack([np.interp(range(256), steps, part) for part in zip(*_COLOURS)], 1)
    palette[0] = 0, 0, 0, 255 * (1 - _UNSEEN_BRIGHTNESS)
    levels.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    colours = levels.convert("RGBA")
    image.paste(colours, mask=colours)
    return image


def _shrunk(picture: Picture, max_side: int | None) -> tuple[int, int]:
    """The width and the height of the upright picture, with neither above `max_side`."""
    require(max_side is None or max_side > 0, f"max_side must be positive, not {max_side}.")
    factor = min((max_side or math.inf) / max(picture.size), 1)
    width, height = (max(round(side * factor), 1) for side in picture.size)
    return width, height


def _pixels(start: float, end: float, factor: float, length: int) -> tuple[int, int]:
    """A span of the picture as whole pixels of the map, at least one."""
    first = min(round(start * factor), length - 1)
    return first, max(round(end * factor), first + 1)


def _interpolation(cells: int, side: int, window: int, pixels: int) -> np.ndarray:
    """Linear weights, `pixels` x `cells`. The cells cover a side of the network's input, and the
    pixels only the window in its middle."""
    places = (side - window) // 2 + (np.arange(pixels) + 0.5) * window / pixels
    places = (places * cells / side - 0.5).clip(0, cells - 1).astype(np.float32)
    return (1 - abs(places[:, None] - np.arange(cells, dtype=np.float32))).clip(0)
