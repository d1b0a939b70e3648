"""Fills in the preprocessing keys of a config, and reads back the preprocessing that results."""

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
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.splits import Split
from classifiers.data.transforms import geometry
from classifiers.data.transforms.geometry import EvalTransform, Transform
from classifiers.runtime.images.deep import as_range
from classifiers.utils.errors import require
from classifiers.utils.sizes import GivenSize, as_size

logger = logging.getLogger(__name__)
_DEFAULTS = Preprocessing(
    geometry.DEFAULT_SIZE, geometry.DEFAULT_CROP_RATIO, geometry.DEFAULT_INTERPOLATION, False
)


def fill_geometry(dataloader: DictConfig, inherited: Preprocessing) -> GivenSize | None:
    """Sets the preprocessing keys that are null to the `inherited` values, or to the defaults.

    Args:
        inherited: the preprocessing that was saved with the initial weights.

    Returns:
        The image size, or None if neither the config nor the weights state one.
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
    if inherited.squash_crop_ratio and _accepts(transform, EvalTransform, "squash_crop_ratio"):
        fill(transform, squash_crop_ratio=inherited.squash_crop_ratio)
    for key in PIXELS:
        _pass_to_splits(dataloader, key, getattr(inherited, key))
    return size


def require_pixel_keys_apply(
    dataloader: DictConfig,
    splits: Sequence[str],
    saved: Preprocessing | None = None,
    keys: Sequence[str] = PIXELS,
) -> None:
    """Raises if the config states one of the `PIXELS` keys, and one of `splits` would ignore it.

    It must be called before `fill_geometry`, which adds the values of the weights.

    Args:
        saved: the preprocessing of a run that already used this transform. Its values are accepted.
    """
    for key in keys:
        value = None if _has_other_meaning(dataloader, key) else _stated_value(dataloader, key)
        if not value or (saved and _checked(key, value) == _checked(key, getattr(saved, key))):
            continue
        for split in splits:
            require(
                not _is_ignored_by(dataloader, split, key),
                f"{key} is set, but would have no effect on dataloader.{split}, whose transform or "
                f"dataset is your own. Remove {key} from the config, or set dataloader.{key} and "
                f'pass it to your own code as an argument: {key}="${{dataloader.{key}}}".',
            )


def _receivers(dataloader: DictConfig, split: str, key: str) -> list[Any]:
    """Returns the split's transform and dataset, as far as they accept `key`."""
    dataset = node_below(dataloader, split, "dataset")
    places = (node_below(dataset, "transform"), Transform), (dataset, ImageDataset)
    return [node for node, kind in places if _accepts(node, kind, key)]


def _stated_value(dataloader: DictConfig, key: str) -> Any:
    nodes = dataloader, *_receivers(dataloader, "train", key)
    return next((node.get(key) for node in nodes if node.get(key) is not None), None)


def _checked(key: str, value: Any) -> Any:
    return value if key == "pad" else as_range(value)


def _is_ignored_by(dataloader: DictConfig, split: str, key: str) -> bool:
    """Whether the split is the user's own code, and its config does not refer to the key."""
    node = dataloader.get(split)
    return not (node is None or _receivers(dataloader, split, key) or _refers_to(node, key))


def _refers_to(node: Any, key: str) -> bool:
    return bool(re.search(rf"\.{key}\}}", str(node)))


def _pass_to_splits(dataloader: DictConfig, key: str, inherited: Any) -> None:
    """Passes one of the `PIXELS` keys to each split's transform, or else to its dataset.

    This makes the key work in any config. If only training sets it, evaluation gets the same value.
    """
    if _has_other_meaning(dataloader, key):
        return
    stated = _stated_value(dataloader, key)
    if (value := inherited if stated is None else stated) is None:
        return
    if key == "pad":
        require(isinstance(value, bool), f"dataloader.pad must be true or false, not {value!r}.")
    dataloader[key] = value = _checked(key, value)
    for split in ("train", "test") if value else ():
        if nodes := _receivers(dataloader, split, key):
            fill(next((n for n in nodes if n.get(key) is not None), nodes[0]), **{key: value})
        elif _is_ignored_by(dataloader, split, key):
            logger.warning(
                f"dataloader.{key} does not reach dataloader.{split}, whose transform or dataset "
                "is your own. That has to do the same itself."
            )


def _has_other_meaning(dataloader: DictConfig, key: str) -> bool:
    """Whether the config uses the key for its own purpose, as in `padding="${....pad}"`."""
    is_other = key == "pad" and not isinstance(dataloader.get(key), bool | None)
    return is_other and _refers_to(dataloader, key)


def _accepts(node: Any, kind: type, key: str) -> bool:
    """Whether `node` builds a `kind` that accepts `key`. A subclass might not accept it."""
    return calls(node, kind) and bool({key, "**"} & parameters_of(target_of(node)).keys())


def node_below(node: Any, *keys: str) -> Any:
    """Follows `keys` down from a config node. Returns None if one of them is missing."""
    for key in keys:
        node = node.get(key) if OmegaConf.is_dict(node) else None
    return node


def eval_transform_config(dataloader: DictConfig) -> Any:
    """Returns the config of the validation dataset's transform, or None."""
    return node_below(dataloader, "test", "dataset", "transform")


def read_geometry(
    dataloader: DictConfig,
    size: GivenSize | None,
    inherited: Preprocessing,
    train: Split | None,
    test: Split | None,
) -> tuple[Preprocessing, bool]:
    """Returns the preprocessing used in evaluation, and whether it needs a custom transform.

    `size` is the result of `fill_geometry`.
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
    resizing = transform.size, transform.crop_ratio, transform.interpolation, transform.squash
    pixels = {"pad": transform.pad or None, "intensity_range": keys["intensity_range"]}
    return Preprocessing(*resizing, None if ratio == 1 else ratio, **pixels), False


def eval_transform(preprocessing: Preprocessing) -> EvalTransform:
    """Builds the evaluation transform that `preprocessing` describes."""
    return EvalTransform(
        preprocessing.image_size,
        None if preprocessing.interpolation is None else str(preprocessing.interpolation),
        preprocessing.crop_ratio,
        preprocessing.squash,
        preprocessing.squash_crop_ratio,
        pad=preprocessing.pad,
        intensity_range=preprocessing.intensity_range,
    )


def differences(current: Preprocessing, saved: Preprocessing) -> list[str]:
    """Describes, for a message, the settings that are set on both sides and that differ."""
    current = dataclasses.replace(current, pad=bool(current.pad))
    if saved.mean is not None:  # real weights, which were trained unpadded by default
        saved = dataclasses.replace(saved, pad=bool(saved.pad))
    pairs: Mapping[str, Any] = {
        key: (value, getattr(saved, key)) for key, value in vars(current).items()
    }
    return [
        f"{key}={current_value} (theirs is {saved_value})"
        for key, (current_value, saved_value) in pairs.items()
        if current_value is not None
        and saved_value is not None
        and not _is_close(current_value, saved_value)
    ]


def _is_close(one: Any, other: Any) -> bool:
    is_text = isinstance(one, str) or isinstance(other, str)
    return one == other if is_text else np.allclose(one, other, atol=1e-4)
