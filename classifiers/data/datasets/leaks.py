"""Reports what was done to keep copies and groups of images on one side of a split."""

import logging

from classifiers.data.datasets.identical_files import has_copy
from classifiers.data.datasets.image_dataset import ImageDataset

logger = logging.getLogger(__name__)


def log_split(train: object) -> None:
    """Logs how copies and groups affected the training split, if it is an `ImageDataset`."""
    if not isinstance(train, ImageDataset) or train.split != "train":
        return
    catalog, partition = train.catalog, train.partition
    if train.num_dropped_copies:
        logger.info(
            f"{train.num_dropped_copies:,} training images are left out, because they are "
            "identical to validation or test images. `classifiers check` lists them."
        )
    if not (partition.divides(catalog) and (partition.folds or partition.holdout)):
        return
    if (column := catalog.chosen.get("group_column")) is not None:
        logger.info(
            f"Images with the same {column!r} are kept on one side of the split. If they are "
            "independent, set dataloader.train.dataset.group_column=false."
        )
    if not partition.keep_copies and (count := int(has_copy(catalog.digests).sum())):
        logger.info(
            f"{count:,} images have identical copies, which are kept on one side of the split."
        )


def count_divided_groups(dataset: object) -> int:
    """Returns `ImageDataset.num_divided_groups`, or 0 for any other kind of dataset."""
    return dataset.num_divided_groups if isinstance(dataset, ImageDataset) else 0
