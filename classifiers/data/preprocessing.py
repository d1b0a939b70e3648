"""The preprocessing keys of a config: filling them in, and reading back what they come to."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.card import GEOMETRY
from classifiers.config import target_of
from classifiers.config.nodes import calls, fill, parameters_of
from classifiers.data import transforms
from classifiers.data.splits import Split
from classifiers.data.transforms import EvalTransform

logger = logging.getLogger(__name__)
_DEFAULTS = Preprocessing(
    transforms.DEFAULT_SIZE, transforms.DEFAULT_CROP_RATIO, transforms.DEFAULT_INTERPOLATION, False
)


def fill_geometry(dataloader: DictConfig, inherited: Preprocessing) -> int | None:
    """Gives the keys that are null the values of the weights, or else the defaults.

    Returns `image_size`, unless that is only the default.
    """
    size = (
        dataloader.get("image_size") or inherited.image_size if "image_size" in dataloader else None
    )
    for key in GEOMETRY:
        for source in (inherited, _DEFAULTS) if key in dataloader else ():
            fill(dataloader, **{key: getattr(source, key)})
    if "train_image_size" in dataloader:
        fill(dataloader, train_image_size=dataloader.get("image_size"))
    transform = eval_transform_config(dataloader)
    accepted = parameters_of(target_of(transform)) if calls(transform, EvalTransform) else {}
    if inherited.squash_crop_ratio and {"squash_crop_ratio", "**"} & accepted.keys():
        fill(transform, squash_crop_ratio=inherited.squash_crop_ratio)
    return size


def eval_transform_config(dataloader: DictConfig) -> Any:
    node: Any = dataloader
    for key in ("test", "dataset", "transform"):
        node = node.get(key) if OmegaConf.is_dict(node) else None
    return node


def read_geometry(
    dataloader: DictConfig,
    size: int | None,
    inherited: Preprocessing,
    train: Split | None,
    test: Split | None,
) -> tuple[Preprocessing, bool]:
    """What evaluation does to an image, and whether that takes a custom transform.

    `size` is from `fill_geometry`.
    """
    keys = {key: dataloader.get(key) for key in GEOMETRY}
    transform = test.transform if test else None
    if test is None and train and train.transform:  # what evaluation would have used
        keys["image_size"] = size or train.transform.size
        transform = eval_transform(dataclasses.replace(inherited, **keys))
    if type(transform) is not EvalTransform:
        return Preprocessing(**keys, squash_crop_ratio=inherited.squash_crop_ratio), True
    ratio = transform.squash_crop_ratio if transform.squash else 1
    geometry = transform.size, transform.crop_ratio, transform.interpolation, transform.squash
    return Preprocessing(*geometry, None if ratio == 1 else ratio), False


def eval_transform(known: Preprocessing) -> EvalTransform:
    return EvalTransform(
        known.image_size,
        known.interpolation,
        known.crop_ratio,
        known.squash,
        known.squash_crop_ratio,
    )


def differences(ours: Preprocessing, theirs: Preprocessing) -> list[str]:
    """The keys that both know and that differ, for a message."""
    pairs: Mapping[str, Any] = {
        key: (value, getattr(theirs, key)) for key, value in vars(ours).items()
    }
    return [
        f"{key}={a} (theirs is {b})"
        for key, (a, b) in pairs.items()
        if a is not None and b is not None and not _is_close(a, b)
    ]


def _is_close(one: Any, other: Any) -> bool:
    return one == other if isinstance(one, str) else np.allclose(one, other, atol=1e-4)
