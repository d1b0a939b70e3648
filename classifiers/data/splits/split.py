"""`Split` gives the engine one interface to any data loader, whether built in or a user's."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from classifiers.checkpoint import DatasetRecord, Target
from classifiers.data.datasets import identity
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.labels import classes_of, targets_of
from classifiers.data.datasets.training_images import History
from classifiers.data.index.read_options import format_keys
from classifiers.data.loading.loader import Loader, TrainLoader
from classifiers.data.loading.selection import loader_like
from classifiers.data.splits.leave_out import leave_out_training_images, left_out_reason
from classifiers.data.transforms.geometry import Transform
from classifiers.device import Device
from classifiers.utils.sizes import Size, shape_of

logger = logging.getLogger(__name__)


class Split:
    """A data loader, together with the facts about it that training and evaluation need.

    An attribute is None where the loader does not reveal it.

    Attributes:
        transform: the transform, if the loader is one of the built-in fast loaders.
        can_seek: whether the step number determines the batch, so that a resumed run sees the same
            batches as an uninterrupted one.
        size, num_batches: the lengths of the dataset and of the loader.
        catalog: the list of all images in the root, if the dataset is an `ImageDataset`.
        history: for evaluation, the data that the model was trained on.
        num_left_out: how many images were removed from `dataset` because of that history.
        trained_on: a mask of the training images that remain in `dataset` at the user's request.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.dataset: Any = getattr(loader, "dataset", None)
        self.can_seek = isinstance(loader, TrainLoader)
        self._is_built_in = isinstance(loader, Loader)
        self.transform: Transform | None = loader.transform if self._is_built_in else None
        self.total_batch_size: int | None = getattr(loader, "total_batch_size", None)
        self.num_workers: int | None = getattr(loader, "num_workers", None)
        self.size, self.num_batches = length_of(self.dataset), length_of(loader)
        self.catalog = self.dataset.catalog if isinstance(self.dataset, ImageDataset) else None
        self.root = getattr(self.dataset, "root", None)
        self.history, self.num_left_out = History(), 0
        self.trained_on: np.ndarray | None = None

    def __str__(self) -> str:
        if self.catalog is not None:
            return str(self.dataset)
        if self.size is not None:
            return f"{self.size:,} samples from {type(self.dataset).__name__}"
        return f"batches from {type(self.loader).__name__}"

    def log(self, title: str, loader: str | None = None) -> None:
        """Logs a summary of the data.

        If `loader` is the loader's name in the config, such as "train", the summary includes the
        dataset options that were detected automatically.
        """
        logger.info(f"{title + ':':11} {self}")
        if loader and self.catalog is not None and self.catalog.chosen:
            keys = format_keys(self.catalog.chosen, f"dataloader.{loader}.dataset.")
            logger.info(f"Read as:    {keys}")
        if self.num_left_out:
            reason = left_out_reason(self.dataset)
            logger.info(f"Left out:   {self.num_left_out:,} more images, since {reason}")
        if self.trained_on is not None and (count := self.trained_on.sum()):
            logger.info(f"Trained on: {count:,} of these images, so new ones will score lower")

    @functools.cached_property
    def classes(self) -> list[str] | None:
        return classes_of(self.dataset)

    @property
    def targets(self) -> tuple[Target, ...]:
        return targets_of(self.dataset)

    @functools.cached_property
    def record(self) -> DatasetRecord:
        """The description of the dataset that a checkpoint stores."""
        return identity.identify(self.dataset)

    @property
    def image_sizes(self) -> list[Size]:
        """The image sizes that occur in a run. Progressive resizing gives more than one."""
        transform = self.transform
        sizes = (transform.size_at(n / 100) for n in range(101)) if transform else ()
        return sorted(set(sizes), key=shape_of)

    def differs_from(self, record: DatasetRecord) -> bool:
        """Whether the names, labels, file sizes or sampled images differ from those recorded."""
        if self.record.fingerprint != record.fingerprint:
            return True
        return self.catalog is not None and not identity.holds_samples(self.dataset, record)

    def without_training_images(self, history: History) -> "Split":
        """Returns a split for evaluation, without the training images that `history` records."""
        scored = leave_out_training_images(self.loader, history, str(self))
        split = Split(scored.loader)
        split.history, split.trained_on = scored.history, scored.trained_on
        split.num_left_out = scored.num_left_out
        return split

    def with_dataset(self, dataset: Any) -> "Split":
        """Returns a split that scores the same model on `dataset`, with this loader's settings."""
        return Split(loader_like(self.loader, dataset)).without_training_images(self.history)

    def place(self, device: Device) -> None:
        """Makes a built-in loader deliver its batches on `device`."""
        if self._is_built_in:
            self.loader.device = device

    def seek(self, step: int, num_steps: int | None = None) -> None:
        """Makes the loader start at `step` of a run of `num_steps`, if it can."""
        if self.can_seek:
            self.loader.seek(step, num_steps)

    def share_unreadable(self) -> None:
        """Merges the ranks' lists of unreadable images. All ranks must call this."""
        if self._is_built_in:
            self.loader.unreadable.share()


def inputs_of(*splits: Split | None) -> tuple[list[Any], Iterator[str]]:
    """Returns the tables and shards that the splits read, and then their image files.

    `outputs.claim` takes both, to make sure that no output replaces an input.
    """
    datasets = [split.dataset for split in splits if split and split.catalog]
    files = [file for dataset in datasets for file in dataset.sources()]
    return files, (file for dataset in datasets for file in dataset.catalog.image_files())


def length_of(loader: Any) -> int | None:
    """Returns the length of a loader or dataset, or None if it has no length."""
    try:
        return len(loader)
    except (TypeError, ValueError, NotImplementedError):  # endless loaders raise one of these
        return None
