"""The images and the network that the checks use. All ranks get the same."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from classifiers.doctor.site import Site
from classifiers.files import locked
from classifiers.modeling import ClassificationNet

CLASSES = 3
_COUNTS = {"train": 24, "val": 13}  # a prime, so that no ranks or batches share it evenly
_SIZE = 500, 375  # ImageNet's commonest


def photos(site: Site) -> Path:
    """The root of a dataset of JPEGs. The first rank to ask writes it."""
    root, draft = site.folder / "photos", site.folder / "draft"
    with locked(site.folder / "lock"):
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
    """Coarse colour and fine detail, which take about as many bytes as a photograph's."""
    total = np.zeros((_SIZE[1], _SIZE[0], 3), np.float32)
    for cell, channels, share in ((100, 3, 0.55), (16, 3, 0.2), (2, 1, 0.25)):
        noise = rng.integers(0, 256, (_SIZE[1] // cell, _SIZE[0] // cell, channels), np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize(_SIZE, Image.Resampling.BICUBIC)
        total += share * np.atleast_3d(np.asarray(layer))
    return Image.fromarray(total.astype(np.uint8))


class _Network(nn.Sequential):
    """Notes whether it ran compiled."""

    was_compiled = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self.was_compiled = torch.compiler.is_compiling()
        return super().forward(input)


def small_model() -> ClassificationNet:
    """Smooth throughout: at a ReLU or a maximum, rounding could change a whole gradient."""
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


def distance(ours: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> float:
    """How far `ours` is from `expected`, as a share of the way there. Infinite if it is NaN."""
    share = (ours - expected).norm() / (expected - start).norm()
    return float(share.nan_to_num(torch.inf, torch.inf))
