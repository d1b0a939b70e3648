"""Makes a view of a dataset that has only some of its images."""

import copy
from typing import Any

import numpy as np
from torch.utils.data import Subset

from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.memory_cache import MemoryCache
from classifiers.data.images import Picture
from classifiers.data.storage.places import Places


class SelectedSource(ImageSource):
    """A subset of an `ImageSource`. Unlike torch's `Subset`, it stays on the fast path."""

    def __init__(self, source: ImageSource, indices: np.ndarray) -> None:
        self.source, self.indices = source, indices
        self.classes, self.labels = source.classes, np.asarray(source.labels)[indices]
        self.task, self.transform = source.task, source.transform
        self.targets, self.intensity_range = source.targets, source.intensity_range

    def read(self, index: int) -> bytes:
        return self.source.read(self.indices.item(index))

    @property
    def content_digests(self) -> np.ndarray:  # type: ignore[override]
        return self.source.content_digests[self.indices]

    def path(self, index: int) -> str:
        return self.source.path(self.indices.item(index))

    def open(self, index: int) -> Picture:
        return self.source.open(self.indices.item(index))

    def locate(self, indices: Any) -> Places | None:
        return self.source.locate(self.indices.take(indices).tolist())

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.source[self.indices.item(index)]


def select_images(dataset: Any, mask: np.ndarray) -> Any:
    """Returns a dataset of the images for which `mask` is true."""
    indices = np.flatnonzero(mask)
    if isinstance(dataset, ImageDataset):
        return _with_rows(dataset, dataset.rows[indices], dataset.labels[indices])
    if isinstance(dataset, ImageSource):
        return SelectedSource(dataset, indices)
    return Subset(dataset, indices.tolist())


def every_row(dataset: ImageDataset) -> ImageDataset:
    """Returns a dataset of all the images of all splits, indexed by their rows in the catalog."""
    catalog = dataset.catalog
    return _with_rows(dataset, np.arange(len(catalog), dtype=np.int32), catalog.labels)


def unused_images(dataset: Any) -> Any:
    """Returns a dataset of the images that `max_images` left out, or None if it has no such key."""
    return _with_rows(dataset, *dataset.unused) if isinstance(dataset, ImageDataset) else None


def _with_rows(dataset: ImageDataset, rows: np.ndarray, labels: np.ndarray) -> ImageDataset:
    selected = copy.copy(dataset)
    selected.rows, selected.labels = rows, labels
    # Start an empty cache, because its keys are indices and those have changed.
    selected.cache = dataset.cache and MemoryCache(dataset.cache.limit)
    vars(selected).pop("content_digests", None)
    return selected
