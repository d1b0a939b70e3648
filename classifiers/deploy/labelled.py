"""A labelled dataset as a restored model sees it, read and divided as in its run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from detectron2.config import LazyCall
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord
from classifiers.config import build
from classifiers.config.nodes import fill
from classifiers.data import ImageDataset, build_data_loader, splits
from classifiers.data.command_line_keys import parse_scoring_keys
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.datasets.partition import DEFAULT_HOLDOUT
from classifiers.data.datasets.selection import select_images
from classifiers.data.datasets.training_images import SCORE_KEY, History
from classifiers.deploy.restore import Restored
from classifiers.tasks import task_named, task_type


def open_labelled(
    restored: Restored,
    root: str,
    keys: Mapping[str, Any],
    split: str | None,
    opener: DatasetOpener | None = None,
) -> tuple[splits.Split, DictConfig]:
    """With evaluation's preprocessing; and its dataset's config. A `split` of None is the one that
    evaluation would take. Images that the model was trained on are left out."""
    record = restored.run.dataset if restored.run else DatasetRecord()
    stated = {"intensity_range": restored.intensity_range, **parse_scoring_keys(keys), "root": root}
    datasets = restored.training_data
    history = History(
        datasets,
        unrecorded_classes=() if datasets else restored.classes,
        is_allowed=bool(stated.pop(SCORE_KEY, False)),
        key=SCORE_KEY,
        advice="Give a dataset that it never saw, such as the one that its run was validated on",
    )
    dataset = LazyCall(ImageDataset)(
        split=split, transform=restored.transform, opener=opener or DatasetOpener()
    )
    fill(dataset, **stated)
    loader = LazyCall(build_data_loader)(dataset=dataset, training=False)
    targets = restored.card.targets
    splits.follow_training(loader, None, record, targets)
    val = splits.open_validation(loader, None, restored.classes, record, history, targets)
    keys_to_try = "label_column and number_column" if targets else "multi_label=false"
    advice = f"Give other data, or read it with {keys_to_try}."
    task = task_named(restored.card.task, targets)
    task.check_dataset_task(task_type(val.dataset.task), advice)
    return val, loader.dataset


def open_splits(
    restored: Restored, root: str, keys: Mapping[str, Any]
) -> tuple[ImageDataset, ImageDataset]:
    """The images of `root` to quantise on, and others to score on, which the model never saw."""
    val, config = open_labelled(restored, root, keys, None)
    if val.dataset.split == "all" and val.num_left_out:
        val.log("Scoring")
        whole = build(config)
        return select_images(whole, ~np.isin(whole.rows, val.dataset.rows)), val.dataset
    if val.dataset.split == "all":  # the model saw none of them, or they are asked for
        val, config = open_labelled(
            restored, root, {"holdout": DEFAULT_HOLDOUT, **keys}, "val", config.opener
        )
    val.log("Scoring")
    return build(config, split="train", classes=None, targets=None), val.dataset
