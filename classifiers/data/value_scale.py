"""Measures the normalisation in a user's transform, so that training and evaluation agree.

The model normalises uint8 images itself, and treats float images as already normalised. A transform
that returns floats therefore has its own mean and std. They are measured by passing a black and a
white image through it.
"""

import contextlib
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from classifiers.data.datasets.labels import Relabelled
from classifiers.data.loading.workers import keep_random_state
from classifiers.data.splits import Split
from classifiers.data.transforms.geometry import Transform
from classifiers.device import CPU
from classifiers.utils.errors import require

logger = logging.getLogger(__name__)
_ADVICE = "End your transforms in PILToTensor(), with no Normalize, and the model normalises alike."
_DRAWS, _SIDE = 32, 512  # large enough for any usual crop
_NOISE, _HARMLESS_GAP = 0.02, 0.1  # thresholds for `Scale.gap`


class Scale(NamedTuple):
    """A normalisation, which maps each channel to `(pixel / 255 - mean) / std`."""

    mean: list[float]
    std: list[float]

    def __str__(self) -> str:
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in self)
        return f"mean=[{mean}], std=[{std}]"

    def gap(self, other: "Scale") -> float:
        """Returns how far apart two scales put black or white, as a share of the full range."""
        centred, other_centred = (np.array([[0], [1]]) - scale.mean for scale in (self, other))
        return np.abs(centred - other_centred / other.std * self.std).max()


_VARYING = Scale([], [])


def shared_scale(model: Scale, is_stated: bool, train: Split | None, test: Split | None) -> Scale:
    """Returns the normalisation that the network's inputs have in all splits.

    That is the model's own, unless a transform normalises the images differently.

    Args:
        model: the model's mean and std.
        is_stated: the config sets those, so evaluation must use them as they are.

    Raises:
        UserError: if training and evaluation would see images at different scales.
    """
    in_training, in_testing = (_float_scale(s.dataset) if s else None for s in (train, test))
    if in_training is _VARYING or in_testing is _VARYING:
        require(
            not (train and test) or in_training is in_testing,
            f"One transform scales images by no fixed mean and std, and the other does. {_ADVICE}",
        )
        return model
    input_scale = (in_training if train else in_testing) or model
    if train and test:
        kinds = [_kind(train, in_training), _kind(test, in_testing)]
        evaluated = in_testing or (model if is_stated else input_scale)
        require(
            not set(kinds) <= {"bytes", "probed"} or input_scale.gap(evaluated) <= _HARMLESS_GAP,
            f"Training would see images at the scale {input_scale}, but evaluation at "
            f"{evaluated}. The model normalises uint8 images, and takes floats as they are. "
            f"{_ADVICE}",
        )
        require(
            is_stated or set(kinds) != {"bytes", "positive floats"} or max(model.mean) <= 0,
            "One split gives floats that do not look normalised, but the other is at the scale "
            f"{model}. Set model.mean and model.std to the scale of those floats: for floats from "
            "0 to 1, model.mean=0 model.std=1.",
        )
    if input_scale.gap(model) <= _NOISE:
        return model
    if train and not in_testing:
        logger.warning(
            f"The training transform gives floats at the scale {input_scale}, so evaluation and "
            f"prediction use that too, in place of {model}. {_ADVICE}"
        )
    return input_scale


def _kind(split: Split, probed: Scale | None) -> str:
    """Classifies the images of a split as probed, bytes, positive floats or unknown.

    A user's loader may expose neither a transform nor single items, and is then unknown.
    """
    if probed or split.transform:
        return "probed" if probed else "bytes"
    with keep_random_state(), contextlib.suppress(Exception):
        image = torch.as_tensor(split.dataset[0][0])
        if image.min() < 0:
            return "unknown"
        return "positive floats" if image.is_floating_point() else "bytes"
    return "unknown"


def _float_scale(dataset: Any) -> Scale | None:
    """Measures the normalisation of the dataset's transform.

    Returns None if the dataset gives uint8 images or has no transform to measure, and `_VARYING` if
    the transform has no fixed mean and std.
    """
    while isinstance(dataset, Subset | Relabelled | ConcatDataset):
        dataset = dataset.datasets[0] if isinstance(dataset, ConcatDataset) else dataset.dataset
    transform = getattr(dataset, "transform", None)
    if not callable(transform) or isinstance(transform, Transform):
        return None
    black, white = _levels(transform, 0), _levels(transform, 255)
    if black is None or white is None:
        return None
    # Jitter moves white down and black up, and now and then an augmentation inverts them.
    low, high = np.quantile(black, 0.15, 0), np.quantile(white, 0.85, 0)
    if not (high - low > 0.5).all():
        return _VARYING
    std = np.minimum(1 / (high - low), 1)
    return Scale((0 - low * std).round(6).tolist(), std.round(6).tolist())


def _kept_flat(transform: Any, image: Any, level: int) -> Any:
    """Applies `transform`, but resets the image to `level` after each step that gives uint8.

    This cancels colour augmentations, so that only the normalisation is measured.
    """
    from torchvision import transforms
    from torchvision.transforms import v2

    if isinstance(transform, transforms.Compose | v2.Compose):
        for step in transform.transforms:
            image = _kept_flat(step, image, level)
        return image
    image = transform(image)
    if isinstance(image, Image.Image):
        return Image.new("RGB", image.size, (level,) * 3).convert(image.mode)
    return image.clone().fill_(level) if getattr(image, "dtype", None) == torch.uint8 else image


def _levels(transform: Any, level: int) -> np.ndarray | None:
    """Returns what a flat image of `level` becomes, for each random draw and channel.

    The median is taken so that borders and erased patches do not count.
    """
    levels = []
    with keep_random_state():
        for seed in range(_DRAWS):
            CPU.seed(seed)
            try:
                image = torch.as_tensor(
                    _kept_flat(transform, Image.new("RGB", (_SIDE, _SIDE), (level,) * 3), level)
                )
            except Exception:  # the user's own code, which may want another kind of input
                return None
            if not image.is_floating_point() or image.dim() != 3 or len(image) not in (1, 3):
                return None
            levels.append(image.flatten(1).double().median(1).values.expand(3).tolist())
    return np.array(levels)
