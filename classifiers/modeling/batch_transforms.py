"""Random erasing, mixup and cutmix, applied to a normalised batch on its device."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_ERASED_AREA = (0.02, 0.33)  # the defaults of torchvision's RandomErasing
_ERASED_LOG_RATIO = (math.log(0.3), math.log(3.3))


def erase(images: torch.Tensor, probability: float, seeds: Sequence[int] | None) -> torch.Tensor:
    """Sets a random rectangle of some images to zero, the mean colour.

    torchvision's RandomErasing would give every image of a batch the same rectangle.
    """
    height, width = images.shape[-2:]
    images = images.clone()
    for index, seed in enumerate(seeds or torch.randint(2**62, (len(images),)).tolist()):
        rng = random.Random(seed + 1)  # `seed` was already used for the crop and the flip
        for _ in range(10 if rng.random() < probability else 0):
            area = height * width * rng.uniform(*_ERASED_AREA)
            ratio = math.exp(rng.uniform(*_ERASED_LOG_RATIO))
            h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if h < height and w < width:
                top, left = rng.randint(0, height - h), rng.randint(0, width - w)
                images[index, :, top : top + h, left : left + w] = 0
                break
    return images


@dataclass
class Blend:
    """Mixes targets like the images: `share` of each one, and the rest from the previous one."""

    share: torch.Tensor

    def __call__(self, targets: torch.Tensor) -> torch.Tensor:
        return self.share * targets + (1 - self.share) * targets.roll(1, 0)

    def lone_labels(self, targets: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the labels that mixing loses, since the other image's label is unknown (NaN).

        There is a (share, targets) pair for each of the two images, with NaN for all other labels.
        """
        previous = targets.roll(1, 0)
        return [
            (self.share, targets.where(previous.isnan(), torch.nan)),
            (1 - self.share, previous.where(targets.isnan(), torch.nan)),
        ]


def mix(images: torch.Tensor, mixup: float, cutmix: float) -> tuple[torch.Tensor, Blend | None]:
    """Applies mixup or cutmix. Returns the images, and a `Blend` that mixes their targets."""
    if not (mixup or cutmix):
        return images, None
    from torchvision.transforms import v2

    choices = [
        transform_class(alpha=float(a))
        for transform_class, a in ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        if a
    ]
    transform = choices[int(torch.randint(len(choices), ()))]
    # Mixing an identity matrix reveals the mixing ratio without needing the number of classes.
    images, shares = transform(images, torch.eye(len(images), device=images.device))
    return images, Blend(shares[0, 0])
