"""Which images train and which validate. Here too, another's loader or dataset is adapted."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from detectron2.utils import comm
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord
from classifiers.config import build
from classifiers.config.nodes import calls, fill, verbatim
from classifiers.data import following, identity
from classifiers.data.labels import Relabelled, classes_of
from classifiers.data.loader import Loader, TrainLoader, build_data_loader
from classifiers.data.sources.dataset import ImageDataset
from classifiers.data.sources.fetching import fetch_together
from classifiers.data.sources.opening import name_root
from classifiers.data.sources.options import format_keys
from classifiers.data.sources.partition import DEFAULT_HOLDOUT
from classifiers.data.sources.shards import numbers_its_classes
from classifiers.data.transforms import Transform
from classifiers.device import Device
from classifiers.device.distributed import wait_for_all
from classifiers.errors import require, some_of
from classifiers.sizes import Size, shape_of

logger = logging.getLogger(__name__)


class Split:
    """A loader of any origin, with all that is asked of it. What it cannot tell is None.

    Attributes:
        transform: that of the fast path.
        can_seek: its batches follow from the step, so that a resumed run sees the same ones.
        trained_on: for evaluation, a mask of the images that the model was trained on.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.dataset: Any = getattr(loader, "dataset", None)
        self.can_seek, self._is_ours = isinstance(loader, TrainLoader), isinstance(loader, Loader)
        self.transform: Transform | None = loader.transform if self._is_ours else None
        self.total_batch_size: int | None = getattr(loader, "total_batch_size", None)
        self.num_workers: int | None = getattr(loader, "num_workers", None)
        self.size, self.num_batches = length_of(self.dataset), length_of(loader)
        self.catalog = self.dataset.catalog if isinstance(self.dataset, ImageDataset) else None
        self.root = getattr(self.dataset, "root", None)
        self.trained_on: np.ndarray | None = None

    def __str__(self) -> str:
        if self.catalog is not None:
            return str(self.dataset)
        if self.size is not None:
            return f"{self.size:,} samples from {type(self.dataset).__name__}"
        return f"batches from {type(self.loader).__name__}"

    def log(self, title: str, loader: str | None = None) -> None:
        """With the name of its `loader` in the config, also the keys that were guessed."""
        logger.info(f"{title + ':':11} {self}")
        if loader and self.catalog is not None and self.catalog.chosen:
            keys = format_keys(self.catalog.chosen, f"dataloader.{loader}.dataset.")
            logger.info(f"Read as:    {keys}")

    @functools.cached_property
    def classes(self) -> list[str] | None:
        return classes_of(self.dataset)

    @functools.cached_property
    def record(self) -> DatasetRecord:
        return identity.identify(self.dataset)

    @property
    def image_sizes(self) -> list[Size]:
        """Each size that its images have in the course of a run."""
        transform = self.transform
        sizes = (transform.size_at(n / 100) for n in range(101)) if transform else ()
        return sorted(set(sizes), key=shape_of)

    def differs_from(self, record: DatasetRecord) -> bool:
        """In names, labels, file sizes, or the content of the images that the record samples."""
        if self.record.fingerprint != record.fingerprint:
            return True
        return self.catalog is not None and not identity.holds_samples(self.dataset, record)

    def continues(self, earlier: DatasetRecord) -> None:
        """For a resumed run, whose record must keep all that it has trained on."""
        self.record = identity.with_earlier(self.record, earlier, self.dataset)

    def place(self, device: Device) -> None:
        if self._is_ours:
            self.loader.device = device

    def seek(self, step: int, num_steps: int | None = None) -> None:
        if self.can_seek:
            self.loader.seek(step, num_steps)

    def share_unreadable(self) -> None:
        """All ranks must call it."""
        if self._is_ours:
            self.loader.unreadable.share()


def inputs_of(*splits: Split | None) -> tuple[list[Any], Iterator[str]]:
    """The tables and shards that they read, and their images: as `outputs.claim` takes them."""
    datasets = [split.dataset for split in splits if split and split.catalog]
    files = [file for dataset in datasets for file in dataset.sources()]
    return files, (file for dataset in datasets for file in dataset.catalog.image_files())


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, ValueError, NotImplementedError):  # how endless loaders refuse
        return None


def follow_training(test: Any, train: Any, record: DatasetRecord) -> None:
    """Gives the loader's config `test` the dataset keys of `train`, and those of `record` that
    read its root. `open_training` does this by itself."""
    if theirs := _dataset_config(test):
        _fetch(theirs)
        following.follow_reading(theirs, ours := _dataset_config(train), record)
        if ours:
            following.follow_division(theirs, ours, record)


def open_training(train: Any, test: Any) -> Split:
    """Fills in what the loader's config `train` leaves open, and builds it."""
    require(train is not None, "The config has no dataloader.train.")
    ours, theirs = _dataset_config(train), _dataset_config(test)
    _fetch(ours, theirs)
    if ours and theirs:
        following.whole(ours)  # so that its own faults are the first to be named
        follow_training(test, train, DatasetRecord())
    if ours and ours.get("holdout") is None:
        is_used = theirs and identity.is_same(following.whole(ours), following.whole(theirs))
        if not is_used or following.takes(ours, "holdout"):
            ours.holdout = DEFAULT_HOLDOUT if is_used else 0.0
    if comm.get_world_size() > 1:
        wait_for_all()  # one machine may have had Parquet files to convert, and another not
    split = Split(build(train))
    if calls(train, build_data_loader):
        train.total_batch_size, train.num_workers = split.total_batch_size, split.num_workers
    return split


def open_validation(
    test: Any, train: Any, classes: Sequence[str] | None, record: DatasetRecord
) -> Split:
    """As `open_training`, with the labels numbered by `classes`. `record` is of training."""
    if ours := _dataset_config(test):
        _choose_split(ours, _dataset_config(train), record)
        if classes:
            fill(ours, classes=verbatim(classes))
    split = Split(build(test))
    if classes and split.classes and split.classes != list(classes[: len(split.classes)]):
        require(
            calls(test, build_data_loader),
            f"The test loader's classes ({some_of(split.classes)}) are not the model's "
            f"({some_of(classes)}), so its labels would be wrong. Use "
            "classifiers.build_data_loader, which maps them.",
        )
        test.dataset = Relabelled(split.dataset, classes)
        split = Split(build(test))
    if calls(test, build_data_loader):
        test.num_workers = split.num_workers
    split.trained_on = identity.trained_on(split.dataset, record)
    return split


def classes_at(loader: Any) -> list[str] | None:
    """All classes at a loader's root, for weights or a training loader that name none."""
    return following.whole(dataset).classes if (dataset := _dataset_config(loader)) else None


def has_class_numbers(loader: Any) -> bool:
    """Whether the classes at a loader's root are positions among a network's outputs."""
    dataset = _dataset_config(loader)
    return dataset is not None and numbers_its_classes(following.whole(dataset).catalog)


def _dataset_config(loader: Any) -> DictConfig | None:
    dataset = loader.get("dataset") if isinstance(loader, DictConfig) else None
    return dataset if calls(dataset, ImageDataset) else None


def _fetch(*datasets: DictConfig | None) -> None:
    fetch_together(name_root(dataset.root) for dataset in datasets if dataset)


def _choose_split(test: DictConfig, train: DictConfig | None, record: DatasetRecord) -> None:
    """An unsplit root gives its hold-out if it is the training data, and else all of itself."""
    whole, has_holdout = following.whole(test), True
    if identity.is_recorded(whole, record):
        fill(test, holdout=record.holdout)
        following.follow_record(test, record)
    elif train and identity.same_place(train.root, test.root):
        fill(test, holdout=train.get("holdout"))
    else:
        has_holdout = False
    if following.takes(test, "holdout"):
        fill(test, holdout=DEFAULT_HOLDOUT)
    is_whole = whole.catalog.is_unsplit and not (has_holdout and test.get("holdout") != 0)
    fill(test, split="all" if is_whole and not test.get("folds") else "val")
