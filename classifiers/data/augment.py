"""Per-image augmentation, drawn from the sample's own generator."""

import functools
import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode, v2

from classifiers.errors import require
from classifiers.sizes import Size, shape_of


class Policy:
    """torchvision's TrivialAugmentWide (`trivial`) or RandAugment (`rand`).

    Its operations and magnitudes are used as they are. Only the choice among them is made here,
    because torchvision draws from the generator that threads share with dropout.
    """

    def __init__(self, name: str, num_ops: int, magnitude: int) -> None:
        require(
            name in ("trivial", "rand"), f"augment must be trivial, rand or null, not {name!r}."
        )
        require(0 <= magnitude <= 30, f"magnitude must be from 0 to 30, not {magnitude}.")
        self.num_ops = 1 if name == "trivial" else num_ops
        self.magnitude = None if name == "trivial" else magnitude
        self._transform: Any = v2.TrivialAugmentWide() if name == "trivial" else v2.RandAugment()

    def draw(self, size: Size, rng: random.Random) -> list[tuple[str, float]]:
        """The operations for one image, with their magnitudes."""
        chosen = []
        for _ in range(self.num_ops):
            name, magnitudes, signed = rng.choice(_operations(self._transform, size))
            amount = (
                rng.choice(magnitudes) if self.magnitude is None else magnitudes[self.magnitude]
            )
            chosen.append((name, -amount if signed and rng.random() < 0.5 else amount))
        return chosen

    def __call__(self, image: torch.Tensor, rng: random.Random) -> torch.Tensor:
        on_host = image.device.type == "cpu"  # where Pillow is faster than torch
        work: Any = image
        if on_host:
            work = Image.merge("RGB", [Image.fromarray(plane) for plane in image.numpy()])
        for name, amount in self.draw((image.shape[-2], image.shape[-1]), rng):
            work = self._transform._apply_image_or_video_transform(
                work, name, amount, InterpolationMode.BILINEAR, self._transform._fill
            )
        return torch.from_numpy(np.stack(work.split())) if on_host else work


@functools.lru_cache(64)
def _operations(policy: Any, size: Size) -> list[tuple[str, list[float], bool]]:
    bins, operations = 31, []
    for name, (magnitudes, signed) in policy._AUGMENTATION_SPACE.items():
        values = magnitudes(bins, *shape_of(size))
        operations.append((name, [0.0] * bins if values is None else values.tolist(), signed))
    return operations


def shift(image: torch.Tensor, limit: int, rng: random.Random) -> torch.Tensor:
    """Moves the picture by up to `limit` pixels each way, mirroring its edges into the gap."""
    height, width = image.shape[-2:]
    limit = min(limit, height - 1, width - 1)
    left, top = rng.randint(0, 2 * limit), rng.randint(0, 2 * limit)
    return F.pad(image, (limit,) * 4, "reflect")[:, top : top + height, left : left + width]
