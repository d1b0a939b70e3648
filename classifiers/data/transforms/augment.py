"""Augmentation policies (TrivialAugment and RandAugment), using each sample's own generator.

The C extension draws the same random numbers in images/csrc/choose.c, so change both together.
"""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from classifiers.data.images import render
from classifiers.data.transforms.device_operations import WITHOUT_WAITING
from classifiers.utils.errors import require

BINS = 31
# These have torchvision's names and meanings. The C extension identifies each by its position.
POLICY_OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color"),
    *("Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_GEOMETRIC_OPERATIONS = POLICY_OPERATIONS[1:6]
OPERATIONS = (
    *(*POLICY_OPERATIONS, "FlipVertical", "Invert", "SolarizeAdd"),
    # As in timm, these fill the gaps with ImageNet's mean colour.
    *(f"{name}OnMean" for name in _GEOMETRIC_OPERATIONS),
)


def apply_operations(image: torch.Tensor, operations: Sequence[tuple[str, float]]) -> torch.Tensor:
    """Applies `(name, amount)` operations in turn to a 3 x h x w uint8 image on any device.

    The names are those in `OPERATIONS`. On the CPU, the result equals what torchvision gives for a
    Pillow image.
    """
    if not operations:
        return image
    on_host = image.device.type == "cpu"
    if on_host and render.kernel:
        pixels = image.numpy().copy()
        for name, amount in operations:
            render.kernel.operate(pixels, OPERATIONS.index(name), amount)
        return torch.from_numpy(pixels)
    from classifiers.data.transforms.torchvision_operations import (
        BY_NAME,  # torchvision is slow to import
    )

    result: Any = image
    if on_host:
        result = Image.merge("RGB", [Image.fromarray(plane) for plane in image.numpy()])
    by_name = BY_NAME if on_host else BY_NAME | WITHOUT_WAITING
    for name, amount in operations:
        result = by_name[name](result, amount)
    return torch.from_numpy(np.stack(result.split())) if on_host else result


class Policy:
    """torchvision's TrivialAugmentWide (`trivial`) or RandAugment (`rand`).

    torchvision's classes are not used because they draw from torch's global generator. The loader's
    threads would share it with dropout, and a run could not be reproduced.
    """

    def __init__(self, name: str, num_ops: int, magnitude: int) -> None:
        is_valid = name in ("trivial", "rand")
        require(is_valid, f"augment must be trivial, rand, timm or null, not {name!r}.")
        require(0 <= magnitude < BINS, f"magnitude must be from 0 to 30, not {magnitude}.")
        self.name = name
        self.num_ops = 1 if name == "trivial" else num_ops
        self.magnitude = None if name == "trivial" else magnitude

    def draw(self, height: int, width: int, rng: random.Random) -> list[tuple[str, float]]:
        """Chooses the operations for one image, each with its amount."""
        chosen = []
        for _ in range(self.num_ops):
            name, amounts, signed = rng.choice(choices(self.name, height, width))
            amount = rng.choice(amounts) if self.magnitude is None else amounts[self.magnitude]
            chosen.append((name, -amount if signed and rng.random() < 0.5 else amount))
        return chosen

    def __call__(self, image: torch.Tensor, rng: random.Random) -> torch.Tensor:
        return apply_operations(image, self.draw(image.shape[-2], image.shape[-1], rng))


class TimmPolicy(Policy):
    """timm's RandAugment, `rand-mM-nN-mstd0.5-inc1`, with bilinear interpolation."""

    magnitude: int

    def __init__(self, num_ops: int, magnitude: int) -> None:
        require(0 <= magnitude <= 10, f"timm's magnitude must be from 0 to 10, not {magnitude}.")
        self.name, self.num_ops, self.magnitude = "timm", num_ops, magnitude

    def draw(self, height: int, width: int, rng: random.Random) -> list[tuple[str, float]]:
        chosen = []
        for _ in range(self.num_ops):
            if rng.random() < 0.5:
                radius = math.sqrt(-2 * math.log(1 - rng.random()))
                magnitude = self.magnitude + 0.5 * radius * math.cos(math.tau * rng.random())
                level, sign = min(max(magnitude / 10, 0), 1), rng.choice((1, -1))
                chosen.append(rng.choice(timm_choices(level, sign, height, width)))
        return chosen


def timm_choices(level: float, sign: int, height: int, width: int) -> list[tuple[str, float]]:
    """Returns timm's operations, each with its amount at a `level` from 0 to 1."""
    signed, inverted = sign * level, int(level * 256)
    moves = zip(_GEOMETRIC_OPERATIONS, (0.3, 0.3, 0.45 * width, 0.45 * height, 30))
    return [
        *((f"{name}OnMean", signed * maximum) for name, maximum in moves),
        *((name, signed * 0.9) for name in ("Brightness", "Color", "Contrast", "Sharpness")),
        ("Posterize", 4 - int(level * 4)),
        ("Solarize", (255.5 - inverted) / 255) if inverted else ("Identity", 0),
        ("SolarizeAdd", int(level * 110)),
        *((name, 0) for name in ("AutoContrast", "Equalize", "Invert")),
    ]


def policy_named(name: str, num_ops: int, magnitude: int) -> Policy:
    return TimmPolicy(num_ops, magnitude) if name == "timm" else Policy(name, num_ops, magnitude)


@functools.lru_cache(64)
def choices(policy: str, height: int, width: int) -> list[tuple[str, list[float], bool]]:
    """Lists a policy's operations as (name, amount at each magnitude, whether it has a sign)."""
    if policy == "trivial":
        slope, shift_x, shift_y, degrees, gain, bits = 0.99, 32.0, 32.0, 135.0, 0.99, 6
    else:
        fraction = 150 / 331
        slope, shift_x, shift_y, degrees, gain, bits = (
            0.3,
            fraction * width,
            fraction * height,
            30.0,
            0.9,
            4,
        )
    signed = dict(
        ShearX=slope, ShearY=slope, TranslateX=shift_x, TranslateY=shift_y, Rotate=degrees
    )
    signed |= dict.fromkeys(("Brightness", "Color", "Contrast", "Sharpness"), gain)
    amounts = {name: torch.linspace(0.0, maximum, BINS) for name, maximum in signed.items()}
    amounts["Posterize"] = (8 - torch.arange(BINS) / ((BINS - 1) / bits)).round()
    amounts["Solarize"] = torch.linspace(1.0, 0.0, BINS)
    return [
        (name, amounts.get(name, torch.zeros(BINS)).tolist(), name in signed)
        for name in POLICY_OPERATIONS
    ]


def shift(image: torch.Tensor, limit: int, rng: random.Random) -> torch.Tensor:
    """Moves the image by up to `limit` pixels on each axis, and fills the gap by reflection."""
    height, width = image.shape[-2:]
    limit = min(limit, height - 1, width - 1)
    left, top = rng.randint(0, 2 * limit), rng.randint(0, 2 * limit)
    return F.pad(image, (limit,) * 4, "reflect")[:, top : top + height, left : left + width]
