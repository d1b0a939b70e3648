"""Computes the content digests of any dataset, whether built in or from torchvision."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from classifiers.data.datasets.digest_cache import file_digests
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.labels import Relabelled


def content_digests(dataset: Any) -> np.ndarray | None:
    """A uint64 hash of each image's file, or 0 where the file cannot be read.

    A file has the same digest in a folder, an archive, a pack or a store. The result is None for a
    dataset that does not give access to its files.
    """
    if isinstance(dataset, Relabelled):
        return content_digests(dataset.dataset)
    if isinstance(dataset, Subset):
        digests = content_digests(dataset.dataset)
        return None if digests is None else digests[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for part in map(content_digests, dataset.datasets) if part is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if isinstance(dataset, DatasetFolder):
        return file_digests(str(dataset.root), [str(path) for path, _ in dataset.samples])
    if isinstance(dataset, ImageSource) and type(dataset).read is not ImageSource.read:
        return dataset.content_digests
    return None
