"""The preprocessing keys of a config: filling them in, and reading back what they come to."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.card import GEOMETRY, PIXELS
from classifiers.config import target_of
from classifiers.config.nodes import calls, fill, parameters_of
from classifiers.data import transforms
from classifiers.data.images.deep import as_range
from classifiers.data.sources import ImageDataset
from classifiers.data.splits import Split
from classifiers.data.transforms import EvalTransform, Transform
from classifiers.errors import require
from classifiers.sizes import GivenSize, as_size

logger = logging.getLogger(__name__)
_DEFAULTS = Preprocessing(
    transforms.DEFAULT_SIZE, transforms.DEFAULT_CROP_RATIO, transforms.DEFAULT_INTERPOLATION, False
)


def fill_geometry(dataloader: DictConfig, inherited: Preprocessing) -> GivenSize | None:
    """Gives the keys that are null the values of the weights, or else the defaults.

    Returns `image_size`, unless that is only the default.
    """
    for key in ("image_size", "train_image_size"):
        if isinstance(dataloader.get(key), Sequence):
            dataloader[key] = as_size(dataloader[key], f"dataloader.{key}")
    size = (
        dataloader.get("image_size") or inherited.image_size if "image_size" in dataloader else None
    )
    for key in GEOMETRY:
        for source in (inherited, _DEFAULTS) if key in dataloader else ():
            fill(dataloader, **{key: getattr(source, key)})
    if "train_image_size" in dataloader:
        fill(dataloader, train_image_size=dataloader.get("image_size"))
    transform = eval_transform_config(dataloader)
    if inherited.squash_crop_ratio and _takes(transform, EvalTransform, "squash_crop_ratio"):
        fill(transform, squash_crop_ratio=inherited.squash_crop_ratio)
    for key in PIXELS:
        _pass_on(dataloader, key, getattr(inherited, key))
    return size


def _pass_on(dataloader: DictConfig, key: str, inherited: Any) -> None:
    """Gives one of `PIXELS` to each split's transform, or else to its dataset. So it works in any
    config. Where only training states it, evaluation follows."""
    if _is_users_own(dataloader, key):
        return
    takers: dict[str, Any] = {}
    stated = [dataloader.get(key)]
    for split in ("train", "test"):
        dataset = _below(dataloader, split, "dataset")
        places = (_below(dataset, "transform"), Transform), (dataset, ImageDataset)
        nodes = [node for node, kind in places if _takes(node, kind, key)]
        stated += [node.get(key) for node in nodes if split == "train"]
        if dataloader.get(split) is not None:
            takers[split] = next(
                (n for n in nodes if n.get(key) is not None), next(iter(nodes), None)
            )
    if (value := next((v for v in (*stated, inherited) if v is not None), None)) is None:
        return
    if key == "pad":
        require(isinstance(value, bool), f"dataloader.pad must be true or false, not {value!r}.")
    dataloader[key] = value = value if key == "pad" else as_range(value)
    for split, node in takers.items() if value else ():
        if node is None:
            logger.warning(
                f"dataloader.{key} does not reach dataloader.{split}, whose transform or dataset "
                "is your own. That has to do the same itself."
            )
        else:
            fill(node, **{key: value})


def _is_users_own(dataloader: DictConfig, key: str) -> bool:
    """A config may use the name for something of its own, as in `padding="${....pad}"`."""
    is_other = key == "pad" and not isinstance(dataloader.get(key), bool | None)
    return is_other and bool(re.search(rf"\.{key}\}}", str(dataloader)))


def _takes(node: Any, kind: type, key: str) -> bool:
    """A subclass may not."""
    return calls(node, kind) and bool({key, "**"} & parameters_of(target_of(node)).keys())


def _below(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if OmegaConf.is_dict(node) else None
    return node


def eval_transform_config(dataloader: DictConfig) -> Any:
    return _below(dataloader, "test", "dataset", "transform")


def read_geometry(
    dataloader: DictConfig,
    size: GivenSize | None,
    inherited: Preprocessing,
    train: Split | None,
    test: Split | None,
) -> tuple[Preprocessing, bool]:
    """What evaluation does to an image, and whether that takes a custom transform.

    `size` is from `fill_geometry`.
    """
    keys = {key: dataloader.get(key) for key in GEOMETRY}
    keys["pad"] = dataloader.get("pad") is True or None
    dataset = getattr(test or train, "dataset", None)
    stated = getattr(dataset, "range_in_use", dataloader.get("intensity_range"))
    keys["intensity_range"] = as_range(stated)
    transform = test.transform if test else None
    if test is None and train and train.transform:  # what evaluation would have used
        keys["image_size"] = size or train.transform.size
        keys["pad"] = train.transform.pad
        transform = eval_transform(dataclasses.replace(inherited, **keys))
    if type(transform) is not EvalTransform:
        return Preprocessing(**keys, squash_crop_ratio=inherited.squash_crop_ratio), True
    ratio = transform.squash_crop_ratio if transform.squash else 1
    geometry = transform.size, transform.crop_ratio, transform.interpolation, transform.squash
    pixels = {"pad": transform.pad or None, "intensity_range": keys["intensity_range"]}
    return Preprocessing(*geometry, None if ratio == 1 else ratio, **pixels), False


def eval_transform(known: Preprocessing) -> EvalTransform:
    return EvalTransform(
        known.image_size,
        known.interpolation,
        known.crop_ratio,
        known.squash,
        known.squash_crop_ratio,
        pad=known.pad,
        intensity_range=known.intensity_range,
    )


def differences(ours: Preprocessing, theirs: Preprocessing) -> list[str]:
    """The keys that both know and that differ, for a message."""
    ours = dataclasses.replace(ours, pad=bool(ours.pad))
    if theirs.mean is not None:  # of real weights, which had no padding unless they say so
        theirs = dataclasses.replace(theirs, pad=bool(theirs.pad))
    pairs: Mapping[str, Any] = {
        key: (value, getattr(theirs, key)) for key, value in vars(ours).items()
    }
    return [
        f"{key}={a} (theirs is {b})"
        for key, (a, b) in pairs.items()
        if a is not None and b is not None and not _is_close(a, b)
    ]


def _is_close(one: Any, other: Any) -> bool:
    is_text = isinstance(one, str) or isinstance(other, str)
    return one == other if is_text else np.allclose(one, other, atol=1e-4)
