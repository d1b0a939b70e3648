"""Versions of augmentation operations that do not make the CPU wait for the GPU.

torchvision's versions synchronise with the device for every image, because they copy a small matrix
to it or write through a mask. These give the same pixels, and pass only Python numbers to the
device. Each takes a 3 x h x w uint8 image and an amount.
"""

import math
from collections.abc import Callable

import torch
from torch.nn import functional as F

MEAN_COLOUR = [124, 116, 104]  # ImageNet's
_Row = tuple[float, float, float]


def _warp(image: torch.Tensor, x_row: _Row, y_row: _Row, fill_mean: bool = False) -> torch.Tensor:
    """Applies an affine transform, and fills the gaps with black or with the mean colour.

    The output pixel at (x, y) is read from the position whose coordinates are the dot products of
    `x_row` and `y_row` with (x, y, 1).
    """
    height, width = image.shape[-2:]
    x = torch.arange(0.5, width, device=image.device)
    y = torch.arange(0.5, height, device=image.device)[:, None]
    grid = [
        x * (2 * a / side) + (y * (2 * b / side) + (2 * c / side - 1))
        for (a, b, c), side in ((x_row, width), (y_row, height))
    ]
    # With `fill_mean`, a fourth channel of ones tracks which pixels the image still covers.
    planes = F.pad(image[None].float(), (0, 0, 0, 0, 0, int(fill_mean)), value=1.0)
    warped = F.grid_sample(planes, torch.stack(grid, -1)[None], align_corners=False)[0]
    for plane, level in zip(warped, MEAN_COLOUR if fill_mean else ()):
        plane.sub_(level).mul_(warped[3]).add_(level)
    return warped[:3].round_().to(torch.uint8)


def _rotate(image: torch.Tensor, degrees: float, fill_mean: bool = False) -> torch.Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    y, x = (side / 2 for side in image.shape[-2:])
    x_row, y_row = (cos, -sin, x - cos * x + sin * y), (sin, cos, y - sin * x - cos * y)
    return _warp(image, x_row, y_row, fill_mean)


def _sharpen(image: torch.Tensor, gain: float) -> torch.Tensor:
    if min(image.shape[-2:]) < 3:
        return image
    result = image.float()
    inside = result[:, 1:-1, 1:-1]
    smooth = (9 * F.avg_pool2d(result, 3, 1) + 4 * inside) / 13
    inside.add_(inside - smooth.round_(), alpha=gain)
    return result.clamp_(0, 255).to(torch.uint8)


def _autocontrast(image: torch.Tensor, _: float) -> torch.Tensor:
    values = image.float()
    low, high = values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True)
    return torch.where(high > low, (values - low) * 255 / (high - low), values).to(torch.uint8)


WITHOUT_WAITING: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "ShearX": lambda image, slope: _warp(image, (1, slope, 0), (0, 1, 0)),
    "ShearY": lambda image, slope: _warp(image, (1, 0, 0), (slope, 1, 0)),
    "TranslateX": lambda image, pixels: _warp(image, (1, 0, -int(pixels)), (0, 1, 0)),
    "TranslateY": lambda image, pixels: _warp(image, (1, 0, 0), (0, 1, -int(pixels))),
    "Rotate": _rotate,
    "Sharpness": _sharpen,
    "AutoContrast": _autocontrast,
    "ShearXOnMean": lambda image, slope: _warp(image, (1, slope, 0), (0, 1, 0), True),
    "ShearYOnMean": lambda image, slope: _warp(image, (1, 0, 0), (slope, 1, 0), True),
    "TranslateXOnMean": lambda image, pixels: _warp(image, (1, 0, -pixels), (0, 1, 0), True),
    "TranslateYOnMean": lambda image, pixels: _warp(image, (1, 0, 0), (0, 1, -pixels), True),
    "RotateOnMean": lambda image, degrees: _rotate(image, degrees, True),
}
