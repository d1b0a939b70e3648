"""The operations of `vertical_flip`, `rotation` and `color_jitter`."""

from collections.abc import Callable, Sequence

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

_OPERATIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "FlipVertical": lambda image, _: F.vertical_flip(image),
    "Rotate": lambda image, degrees: F.rotate(image, degrees, InterpolationMode.BILINEAR),
    "Brightness": lambda image, amount: F.adjust_brightness(image, 1 + amount),
    "Contrast": lambda image, amount: F.adjust_contrast(image, 1 + amount),
    "Color": lambda image, amount: F.adjust_saturation(image, 1 + amount),
}


def apply_operations(image: torch.Tensor, operations: Sequence[tuple[str, float]]) -> torch.Tensor:
    """For a 3 x h x w uint8 image on any device, by the names of torchvision's AutoAugment."""
    for name, amount in operations:
        image = _OPERATIONS[name](image, amount)
    return image
