"""The transforms of the fast path. They say which pixels they need before any are decoded."""

import math
import random
from collections.abc import Sequence

import numpy as np
import torch

from classifiers.data import augment as augmentation
from classifiers.data.images import Crop, Picture
from classifiers.data.images.render import FILTERS, render
from classifiers.errors import require

DEFAULT_SIZE = 224
DEFAULT_CROP_RATIO = 0.875
DEFAULT_INTERPOLATION = "bilinear"


class Transform:
    """Makes a square uint8 image. Subclasses choose the crop, and may augment the result."""

    oversampling = 1  # decode at no less than this many times the output's size
    augments = False

    def __init__(self, size: int | None, interpolation: str | None) -> None:
        self.size = DEFAULT_SIZE if size is None else size
        self.interpolation = interpolation or DEFAULT_INTERPOLATION
        require(self.size > 0, f"The image size must be positive, not {size}.")
        require(
            self.interpolation in FILTERS,
            f"interpolation must be one of {', '.join(FILTERS)}, not {interpolation!r}.",
        )

    def crop(self, width: int, height: int, rng: random.Random) -> Crop:
        raise NotImplementedError

    def augment(self, image: torch.Tensor, rng: random.Random) -> torch.Tensor:
        """Changes a 3 x h x w uint8 image on any device. Called only if `augments` is set."""
        return image

    def size_at(self, progress: float) -> int:
        """The side of the images when this share of the run is done."""
        return self.size

    def window(self, picture: Picture, out: np.ndarray) -> np.ndarray:
        """The part of `out` that the crop goes into. It fills any border itself."""
        return out

    def draw(self, picture: Picture, seed: int, out: np.ndarray) -> None:
        rng, window = random.Random(seed), self.window(picture, out)
        crop = self.crop(*picture.size, rng)
        pixels = out if window is out else np.empty(window.shape, np.uint8)
        render(picture, crop, pixels, self.interpolation, self.oversampling)
        if pixels is not out:
            window[:] = pixels
        if self.augments:
            out[:] = self.augment(torch.from_numpy(out), rng).numpy()


class TrainTransform(Transform):
    """torchvision's RandomResizedCrop and RandomHorizontalFlip, then optional augmentation.

    Args:
        scale: range of the crop's share of the area. None squashes the whole image instead.
        ratio: range of the crop's width over its height.
        attempts: crops to try before falling back to a centred one.
        flip: probability of mirroring.
        shift: largest random translation, in output pixels.
        augment: `trivial` for TrivialAugmentWide, or `rand` for RandAugment with `num_ops`
            operations of `magnitude` (0 to 30).
        start_size: progressive resizing. The side grows from this to `size` in four equal stages.
    """

    def __init__(
        self,
        size: int | None = None,
        interpolation: str | None = None,
        scale: Sequence[float] | None = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        attempts: int = 10,
        flip: float = 0.5,
        shift: int = 0,
        augment: str | None = None,
        num_ops: int = 2,
        magnitude: int = 9,
        start_size: int | None = None,
    ) -> None:
        super().__init__(size, interpolation)
        for name, span in (("scale", (1, 1) if scale is None else scale), ("ratio", ratio)):
            valid = len(span) == 2 and 0 < span[0] <= span[1]
            require(valid, f"{name} must be [low, high] with 0 < low <= high, not {span}.")
        require(0 <= flip <= 1, f"flip is a probability, from 0 to 1, not {flip}.")
        require(shift >= 0, f"shift must not be negative, but is {shift}.")
        require(
            start_size is None or 0 < start_size <= self.size,
            f"start_size must be from 1 to the training size ({self.size}), not {start_size}.",
        )
        self.scale, self.ratio = tuple(scale or ()), tuple(ratio)
        self.attempts, self.flip, self.shift, self.start_size = attempts, flip, shift, start_size
        self.policy = augmentation.Policy(augment, num_ops, magnitude) if augment else None
        self.augments = bool(self.policy or shift)
        self.log_ratio = math.log(ratio[0]), math.log(ratio[1])

    def crop(self, width: int, height: int, rng: random.Random) -> Crop:
        flip = rng.random() < self.flip
        if not self.scale:
            return Crop((0, 0, width, height), flip)
        for _ in range(self.attempts):
            area = width * height * rng.uniform(*self.scale)
            aspect = math.exp(rng.uniform(*self.log_ratio))
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = (
                    int(rng.random() * (width - w + 1)),
                    int(rng.random() * (height - h + 1)),
                )
                return Crop((left, top, left + w, top + h), flip)
        w = max(1, min(width, round(height * self.ratio[1])))
        h = max(1, min(height, round(width / self.ratio[0])))
        left, top = (width - w) // 2, (height - h) // 2
        return Crop((left, top, left + w, top + h), flip)

    def augment(self, image: torch.Tensor, rng: random.Random) -> torch.Tensor:
        if self.shift:
            image = augmentation.shift(image, self.shift, rng)
        return self.policy(image, rng) if self.policy else image

    def size_at(self, progress: float) -> int:
        stage = int(progress * 4)
        if self.start_size is None or stage >= 3:
            return self.size
        return self.start_size + (self.size - self.start_size) * stage // 3 // 8 * 8


class EvalTransform(Transform):
    """Resizes the short side to `size / crop_ratio` and takes the centre, as torchvision's Resize
    and CenterCrop do. So a ratio above 1 leaves a black border.

    With `squash`, it resizes both sides to `size / squash_crop_ratio` instead.
    """

    oversampling = 2  # published accuracies come from full decodes; stay close to them

    def __init__(
        self,
        size: int | None = None,
        interpolation: str | None = None,
        crop_ratio: float | None = None,
        squash: bool | None = None,
        squash_crop_ratio: float | None = None,
    ) -> None:
        super().__init__(size, interpolation)
        self.crop_ratio = DEFAULT_CROP_RATIO if crop_ratio is None else crop_ratio
        self.squash = bool(squash)
        self.squash_crop_ratio = 1.0 if squash_crop_ratio is None else squash_crop_ratio
        for name in ("crop_ratio", "squash_crop_ratio"):
            ratio = getattr(self, name)
            require(0 < ratio <= 2, f"{name} must be above 0 and at most 2, not {ratio}.")
        ratio = self.squash_crop_ratio if squash else self.crop_ratio
        self.resize = max(int(self.size / ratio + 1e-6), 1)

    def crop(self, width: int, height: int, rng: random.Random) -> Crop:
        if self.squash and self.resize <= self.size:
            return Crop((0, 0, width, height))
        (left, right), (top, bottom) = map(
            self._centre, (width, height), self._resized(width, height)
        )
        return Crop((left, top, right, bottom), cut=False)

    def window(self, picture: Picture, out: np.ndarray) -> np.ndarray:
        if self.resize >= self.size:
            return out
        out[:] = 0
        width, height = (min(side, self.size) for side in self._resized(*picture.size))
        left, top = (self.size - width) // 2, (self.size - height) // 2
        return out[:, top : top + height, left : left + width]

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if self.squash:
            return self.resize, self.resize
        short = min(width, height)
        return int(self.resize * width / short), int(self.resize * height / short)

    def _centre(self, length: int, resized: int) -> tuple[float, float]:
        if resized < self.size:
            return 0, length
        start = round((resized - self.size) / 2)
        return start * length / resized, (start + self.size) * length / resized
