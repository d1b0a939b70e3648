"""A labelled dataset as a restored model sees it, read and divided as in its run."""

import logging
from collections.abc import Mapping
from typing import Any

from detectron2.config import LazyCall
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord
from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.config import build
from classifiers.data import ImageDataset, build_data_loader, splits
from classifiers.data.bare_keys import parse_keys
from classifiers.data.sources.opening import scanning_once
from classifiers.deploy.restore import Restored
from classifiers.errors import require

logger = logging.getLogger(__name__)


def open_labelled(
    restored: Restored, root: str, keys: Mapping[str, Any], split: str | None
) -> tuple[splits.Split, DictConfig]:
    """With evaluation's preprocessing; and its dataset's config. A `split` of None is the one that
    evaluation would take."""
    record = restored.run.dataset if restored.run else DatasetRecord()
    stated = {"intensity_range": restored.intensity_range, **parse_keys(keys), "root": root}
    stated = {k: v.replace("${", r"\${") if isinstance(v, str) else v for k, v in stated.items()}
    dataset = LazyCall(ImageDataset)(split=split, transform=restored.transform, **stated)
    loader = LazyCall(build_data_loader)(dataset=dataset, training=False)
    splits.follow_training(loader, None, record)
    val = splits.open_validation(loader, None, restored.classes, record)
    require(
        restored.card.task != SINGLE_LABEL or val.dataset.task == SINGLE_LABEL,
        "The data has several labels an image, but the model is for one. Give other data, or "
        "read it with multi_label=false.",
    )
    if val.trained_on is not None and (count := val.trained_on.sum()):
        logger.warning(
            f"{count:,} of the {val.size:,} images are training images. The model does too well on "
            "them, which biases what is fitted or scored here. Give images that it never saw."
        )
    return val, loader.dataset


@scanning_once()
def open_splits(
    restored: Restored, root: str, keys: Mapping[str, Any]
) -> tuple[ImageDataset, ImageDataset]:
    """The training and the validation images of `root`."""
    val, config = open_labelled(restored, root, keys, "val")
    return build(config, split="train", classes=None), val.dataset
