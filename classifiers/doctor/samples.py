"""Makes the sample images and the small network that the checks use, the same on every rank."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from classifiers.doctor.context import CheckContext
from classifiers.modeling import ClassificationNet
from classifiers.utils.files import locked

CLASSES = 3
# 13 is prime, so it divides unevenly among ranks and batches.
_COUNTS = {"train": 24, "val": 13}
_SIZE = 500, 375  # the most common size in ImageNet


def photos(context: CheckContext) -> Path:
    """Returns the root of a dataset of synthetic JPEGs. The first rank to ask writes it."""
    root, draft = context.folder / "photos", context.folder / "draft"
    with locked(context.folder / "lock"):
        if not root.exists():
            rng = np.random.default_rng(0)
            for split, count in _COUNTS.items():
                for index in range(count):
                    folder = draft / split / str(index % CLASSES)
                    folder.mkdir(parents=True, exist_ok=True)
                    _photo(rng).save(folder / f"{index}.jpg", quality=95)
            os.rename(draft, root)
    return root


def _photo(rng: np.random.Generator) -> Image.Image:
    """Makes an image with coarse colour and fine detail, which compresses as a photo does."""
    total = np.zeros((_SIZE[1], _SIZE[0], 3), np.float32)
    for cell, channels, fraction in ((100, 3, 0.55), (16, 3, 0.2), (2, 1, 0.25)):
        noise = rng.integers(0, 256, (_SIZE[1] // cell, _SIZE[0] // cell, channels), np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize(_SIZE, Image.Resampling.BICUBIC)
        total += fraction * np.atleast_3d(np.asarray(layer))
    return Image.fromarray(total.astype(np.uint8))


class _Network(nn.Sequential):
    """A `Sequential` that records whether its last forward pass was compiled."""

    was_compiled = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self.was_compiled = torch.compiler.is_compiling()
        return super().forward(input)


def small_model() -> ClassificationNet:
    """Builds a small convolutional network, always with the same weights.

    All its layers are smooth, because at a ReLU or a max-pool a rounding error could change a whole
    gradient.
    """
    torch.default_generator.manual_seed(0)
    network = _Network(
        nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, 2, 1, bias=False),
        nn.BatchNorm2d(32),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASSES),
    )
    return ClassificationNet(network)


def distance(actual: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> float:
    """Returns the error of `actual` relative to the change from `start` to `expected`.

    NaN counts as an infinite error.
    """
    fraction = (actual - expected).norm() / (expected - start).norm()
    return float(fraction.nan_to_num(torch.inf, torch.inf))
