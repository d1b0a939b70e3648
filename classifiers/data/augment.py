"""Per-image augmentation, drawn from the sample's own generator.

The native pass makes the same draws in images/csrc/choose.c: change both together.
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from classifiers.data.images import render
from classifiers.errors import require

BINS = 31
_BILINEAR = InterpolationMode.BILINEAR


def _shear(image: Any, x: float, y: float) -> Any:
    degrees = [math.degrees(math.atan(slope)) for slope in (x, y)]
    return vision.affine(image, 0.0, [0, 0], 1.0, degrees, _BILINEAR, center=[0, 0])


def _translate(image: Any, x: float, y: float) -> Any:
    return vision.affine(image, 0.0, [int(x), int(y)], 1.0, [0.0, 0.0], _BILINEAR)


# On a Pillow image or a tensor. The extension knows each by its position.
OPERATIONS: dict[str, Callable[[Any, float], Any]] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, slope: _shear(image, slope, 0),
    "ShearY": lambda image, slope: _shear(image, 0, slope),
    "TranslateX": lambda image, pixels: _translate(image, pixels, 0),
    "TranslateY": lambda image, pixels: _translate(image, 0, pixels),
    "Rotate": lambda image, degrees: vision.rotate(image, degrees, _BILINEAR),
    "Brightness": lambda image, gain: vision.adjust_brightness(image, 1.0 + gain),
    "Color": lambda image, gain: vision.adjust_saturation(image, 1.0 + gain),
    "Contrast": lambda image, gain: vision.adjust_contrast(image, 1.0 + gain),
    "Sharpness": lambda image, gain: vision.adjust_sharpness(image, 1.0 + gain),
    "Posterize": lambda image, bits: vision.posterize(image, int(bits)),
    "Solarize": lambda image, share: vision.solarize(image, 255.0 * share),
    "AutoContrast": lambda image, _: vision.autocontrast(image),
    "Equalize": lambda image, _: vision.equalize(image),
    "FlipVertical": lambda image, _: vision.vertical_flip(image),
}
_CODES = {name: code for code, name in enumerate(OPERATIONS)}


def apply_operations(image: torch.Tensor, operations: Sequence[tuple[str, float]]) -> torch.Tensor:
    """Each of `OPERATIONS` with its amount, in turn, on a 3 x h x w uint8 image on any device.

    On the host, the pixels are those that torchvision gives for a Pillow image.
    """
    if not operations:
        return image
    on_host = image.device.type == "cpu"
    if on_host and render.kernel:
        pixels = image.numpy().copy()
        for name, amount in operations:
            render.kernel.operate(pixels, _CODES[name], amount)
        return torch.from_numpy(pixels)
    work: Any = image
    if on_host:
        work = Image.merge("RGB", [Image.fromarray(plane) for plane in image.numpy()])
    for name, amount in operations:
        work = OPERATIONS[name](work, amount)
    return torch.from_numpy(np.stack(work.split())) if on_host else work


class Policy:
    """torchvision's TrivialAugmentWide (`trivial`) or RandAugment (`rand`).

    torchvision's own draw from the generator that threads share with dropout.
    """

    def __init__(self, name: str, num_ops: int, magnitude: int) -> None:
        require(
            name in ("trivial", "rand"), f"augment must be trivial, rand or null, not {name!r}."
        )
        require(0 <= magnitude < BINS, f"magnitude must be from 0 to 30, not {magnitude}.")
        self.name = name
        self.num_ops = 1 if name == "trivial" else num_ops
        self.magnitude = None if name == "trivial" else magnitude

    def draw(self, height: int, width: int, rng: random.Random) -> list[tuple[str, float]]:
        """The operations for one image, with their amounts."""
        chosen = []
        for _ in range(self.num_ops):
            name, amounts, signed = rng.choice(choices(self.name, height, width))
            amount = rng.choice(amounts) if self.magnitude is None else amounts[self.magnitude]
            chosen.append((name, -amount if signed and rng.random() < 0.5 else amount))
        return chosen

    def __call__(self, image: torch.Tensor, rng: random.Random) -> torch.Tensor:
        return apply_operations(image, self.draw(image.shape[-2], image.shape[-1], rng))


@functools.lru_cache(64)
def choices(policy: str, height: int, width: int) -> list[tuple[str, list[float], bool]]:
    """A policy's operations, each with its amount at each magnitude and whether it has a sign."""
    if policy == "trivial":
        slope, across, down, degrees, gain, bits = 0.99, 32.0, 32.0, 135.0, 0.99, 6
    else:
        share = 150 / 331
        slope, across, down, degrees, gain, bits = 0.3, share * width, share * height, 30.0, 0.9, 4
    signed = dict(ShearX=slope, ShearY=slope, TranslateX=across, TranslateY=down, Rotate=degrees)
    signed |= dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), gain)
    amounts = {name: torch.linspace(0.0, most, BINS) for name, most in signed.items()}
    amounts["Posterize"] = (8 - torch.arange(BINS) / ((BINS - 1) / bits)).round()
    amounts["Solarize"] = torch.linspace(1.0, 0.0, BINS)
    return [
        (name, amounts.get(name, torch.zeros(BINS)).tolist(), name in signed)
        for name in OPERATIONS
        if name != "FlipVertical"
    ]


def shift(image: torch.Tensor, limit: int, rng: random.Random) -> torch.Tensor:
    """Moves the picture by up to `limit` pixels each way, mirroring its edges into the gap."""
    height, width = image.shape[-2:]
    limit = min(limit, height - 1, width - 1)
    left, top = rng.randint(0, 2 * limit), rng.randint(0, 2 * limit)
    return F.pad(image, (limit,) * 4, "reflect")[:, top : top + height, left : left + width]
