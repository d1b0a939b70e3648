"""`TrainTransform` and `EvalTransform`, which crop and resize images on the loader's fast path.

They choose the crop before any pixel is decoded, so that only the crop needs decoding. The C
extension makes the same choices in images/csrc/choose.c, so change both together.
"""

import copy
import math
import random
from collections.abc import Sequence

import numpy as np
import torch

from classifiers.data.images import Crop, Picture
from classifiers.data.images.render import render
from classifiers.data.transforms import augment as augmentation
from classifiers.runtime.images.deep import GivenRange, IntensityRange, as_range
from classifiers.runtime.images.framing import OVERSAMPLING, Framing, centred, fit_inside
from classifiers.runtime.images.render import FILTERS
from classifiers.utils.errors import require
from classifiers.utils.sizes import GivenSize, Size, as_size, shape_of

DEFAULT_SIZE = 224
DEFAULT_CROP_RATIO = 0.875
DEFAULT_INTERPOLATION = "bilinear"


class Transform:
    """The base class of transforms. A subclass chooses the crop, and may augment the result.

    Args:
        size: the side of a square output, or its height and width. None means 224.
        interpolation: `nearest`, `bilinear` (the default), `bicubic` or `lanczos`.
        pad: whether to keep the whole image and its aspect ratio, and pad it with black.
        intensity_range: for images of more than 8 bits, the values that become black and white, or
            `image` for each image's minimum and maximum.

    Raises:
        UserError: if an argument is not valid.
    """

    oversampling = 1  # decode at no less than this many times the output's size
    augments = False
    pad = False
    intensity_range: IntensityRange = None

    def __init__(
        self,
        size: GivenSize | None,
        interpolation: str | None,
        *,
        pad: bool | None = None,
        intensity_range: GivenRange = None,
    ) -> None:
        self.size = as_size(DEFAULT_SIZE if size is None else size, "The image size")
        self.pad, self.intensity_range = bool(pad), as_range(intensity_range)
        self.interpolation = interpolation or DEFAULT_INTERPOLATION
        require(
            self.interpolation in FILTERS,
            f"interpolation must be one of {', '.join(FILTERS)}, not {interpolation!r}.",
        )

    def crop(self, width: int, height: int, rng: random.Random) -> Crop:
        """Chooses the crop of an upright image of this size, using only `rng` for randomness."""
        raise NotImplementedError

    def augment(self, image: torch.Tensor, rng: random.Random) -> torch.Tensor:
        """Augments a 3 x h x w uint8 image on any device. Called only if `augments` is set."""
        return image

    def size_at(self, progress: float) -> Size:
        """Returns the output size when the fraction `progress` of the run is done."""
        return self.size

    def window(self, picture: Picture, out: np.ndarray) -> np.ndarray:
        """Returns the part of `out` that the crop goes into, and fills any border with black."""
        return centred(out, *self.fitted(picture, out.shape[1:])) if self.pad else out

    def fitted(self, picture: Picture, shape: Sequence[int]) -> tuple[int, int]:
        """Returns the height and width of the resized crop within an output of this shape."""
        return fit_inside(picture, shape) if self.pad else (shape[0], shape[1])

    def draw(self, picture: Picture, seed: int, out: np.ndarray) -> None:
        """Writes the transformed picture into `out`, a 3 x h x w uint8 array."""
        picture = picture.ranged(self.intensity_range)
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
        size, interpolation, intensity_range: see `Transform`.
        scale: the range of the crop's area, as a fraction of the image's. None resizes the whole
            image instead, without keeping its aspect ratio.
        ratio: the range of the crop's aspect ratio, as a multiple of the output's.
        attempts: how many random crops to try before falling back to a centre crop.
        flip: the probability of a horizontal flip.
        shift: the largest random translation, in output pixels.
        augment: `trivial` for TrivialAugmentWide, `rand` for torchvision's RandAugment, or `timm`
            for timm's RandAugment.
        num_ops: the number of RandAugment operations for each image.
        magnitude: their strength, from 0 to 30 for `rand` and from 0 to 10 for `timm`.
        start_size: turns on progressive resizing. The size grows from this to `size` in four stages
            of equal length. A single number means the short side.
        vertical_flip: the probability of a vertical flip.
        rotation: the largest random rotation, in degrees.
        color_jitter: brightness, contrast and saturation each change by up to this fraction.
        pad: whether to pad the whole image instead of cropping it. `scale` and `ratio` then have no
            effect.
        start_size_until: the fraction of the run after which the size changes from `start_size` to
            `size` at once, instead of in four stages.

    Raises:
        UserError: if an argument is out of range.
    """

    def __init__(
        self,
        size: GivenSize | None = None,
        interpolation: str | None = None,
        scale: Sequence[float] | None = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        attempts: int = 10,
        flip: float = 0.5,
        shift: int = 0,
        augment: str | None = None,
        num_ops: int = 2,
        magnitude: int = 9,
        start_size: GivenSize | None = None,
        *,
        vertical_flip: float = 0.0,
        rotation: float = 0.0,
        color_jitter: float = 0.0,
        start_size_until: float | None = None,
        pad: bool | None = None,
        intensity_range: GivenRange = None,
    ) -> None:
        super().__init__(size, interpolation, pad=pad, intensity_range=intensity_range)
        for name, span in (("scale", (1, 1) if scale is None else scale), ("ratio", ratio)):
            valid = len(span) == 2 and 0 < span[0] <= span[1]
            require(valid, f"{name} must be [low, high] with 0 < low <= high, not {span}.")
        for name, chance in (("flip", flip), ("vertical_flip", vertical_flip)):
            require(0 <= chance <= 1, f"{name} is a probability, from 0 to 1, not {chance}.")
        for name, limit in (("shift", shift), ("color_jitter", color_jitter)):
            require(limit >= 0, f"{name} must not be negative, but is {limit}.")
        require(0 <= rotation <= 180, f"rotation must be from 0 to 180 degrees, not {rotation}.")
        height, width = shape_of(self.size)
        self.start_size = None if start_size is None else self._first_size(start_size)
        require(
            start_size_until is None or 0 <= start_size_until < 1,
            f"start_size_until must be at least 0 and below 1, not {start_size_until}.",
        )
        self.start_size_until = start_size_until
        self.scale = () if self.pad else tuple(scale or ())
        self.ratio = tuple(bound * (width / height) for bound in ratio)
        self.attempts, self.flip, self.shift = attempts, flip, shift
        self.vertical_flip, self.rotation, self.color_jitter = vertical_flip, rotation, color_jitter
        self.policy = augmentation.policy_named(augment, num_ops, magnitude) if augment else None
        self.augments = bool(self.policy or shift or vertical_flip or rotation or color_jitter)
        self.log_ratio = math.log(self.ratio[0]), math.log(self.ratio[1])

    def starting_at(self, start_size: GivenSize) -> "TrainTransform":
        """Returns a copy with this `start_size`."""
        transform = copy.copy(self)
        transform.start_size = self._first_size(start_size)
        return transform

    def _first_size(self, given: GivenSize) -> Size:
        first, last = shape_of(as_size(given, "start_size")), shape_of(self.size)
        if not isinstance(given, Sequence):
            first = given * last[0] // min(last), given * last[1] // min(last)
        require(
            first[0] <= last[0] and first[1] <= last[1],
            f"start_size must be from 1 to the training size ({self.size}), not {given}.",
        )
        return as_size(first)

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
        if self.policy:
            image = self.policy(image, rng)
        return augmentation.apply_operations(image, self._further_operations(rng))

    def _further_operations(self, rng: random.Random) -> list[tuple[str, float]]:
        """Chooses the vertical flip, rotation and colour jitter.

        A setting of 0 consumes no random number.
        """
        operations, jitter = [], self.color_jitter
        if self.vertical_flip and rng.random() < self.vertical_flip:
            operations.append(("FlipVertical", 0.0))
        if self.rotation:
            operations.append(("Rotate", rng.uniform(-self.rotation, self.rotation)))
        for name in ("Brightness", "Contrast", "Color") if jitter else ():
            operations.append((name, max(-1, rng.uniform(-jitter, jitter))))
        return operations

    def size_at(self, progress: float) -> Size:
        if self.start_size is not None and self.start_size_until is not None:
            return self.start_size if progress < self.start_size_until else self.size
        stage = int(progress * 4)
        if self.start_size is None or stage >= 3:
            return self.size
        sides = zip(shape_of(self.start_size), shape_of(self.size))
        return as_size([first + (last - first) * stage // 3 // 8 * 8 for first, last in sides])


class EvalTransform(Transform):
    """Resizes the image and takes a centre crop, as torchvision's Resize and CenterCrop do.

    Args:
        size, interpolation, intensity_range: see `Transform`.
        crop_ratio: the image is resized, keeping its aspect ratio, until it just covers `size /
            crop_ratio`. The default is 0.875. A ratio above 1 leaves a black border.
        squash: whether to resize both sides to `size / squash_crop_ratio` instead, without keeping
            the aspect ratio.
        squash_crop_ratio: the crop ratio that `squash` uses. The default is 1.
        pad: whether to pad the whole image instead. It takes precedence over the other options.

    Raises:
        UserError: if an argument is out of range.
    """

    oversampling = OVERSAMPLING

    def __init__(
        self,
        size: GivenSize | None = None,
        interpolation: str | None = None,
        crop_ratio: float | None = None,
        squash: bool | None = None,
        squash_crop_ratio: float | None = None,
        *,
        pad: bool | None = None,
        intensity_range: GivenRange = None,
    ) -> None:
        super().__init__(size, interpolation, pad=pad, intensity_range=intensity_range)
        self.crop_ratio = DEFAULT_CROP_RATIO if crop_ratio is None else crop_ratio
        self.squash = bool(squash)
        self.squash_crop_ratio = 1.0 if squash_crop_ratio is None else squash_crop_ratio
        for name in ("crop_ratio", "squash_crop_ratio"):
            ratio = getattr(self, name)
            require(0 < ratio <= 2, f"{name} must be above 0 and at most 2, not {ratio}.")
        ratio = self.squash_crop_ratio if squash else self.crop_ratio
        self.resize = as_size([max(int(side / ratio + 1e-6), 1) for side in shape_of(self.size)])

    def crop(self, width: int, height: int, rng: random.Random) -> Crop:
        return self.framing.crop(width, height)

    def window(self, picture: Picture, out: np.ndarray) -> np.ndarray:
        return self.framing.window(picture, out)

    @property
    def framing(self) -> Framing:
        """The geometry, which an exported model's runtime shares."""
        return Framing(shape_of(self.size), shape_of(self.resize), self.squash, self.pad)
