"""Crops and resizes a picture, with the C extension if it is built."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from classifiers.data.images import extension
from classifiers.runtime.images.picture import Picture
from classifiers.runtime.images.render import Box, Crop, Renderer

if TYPE_CHECKING:
    import classifiers.data.images._resize as kernel
else:
    kernel = extension.load()  # or None


def scaled(picture: Picture, factor: float, interpolation: str = "bilinear") -> np.ndarray:
    """Returns the whole upright picture resized by `factor`, as an H x W x 3 array."""
    width, height = (max(1, round(side * factor)) for side in picture.size)
    out = np.empty((3, height, width), np.uint8)
    render(picture, Crop((0, 0, *picture.size)), out, interpolation, oversampling=2)
    return out.transpose(1, 2, 0)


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


_renderer = Renderer(resize)
render, render_stored = _renderer.render, _renderer.render_stored
