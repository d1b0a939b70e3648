"""Adds unlabelled images to a training dataset, for a teacher to label."""

import os

import numpy as np

from classifiers.checkpoint import DatasetRecord
from classifiers.checkpoint.contents import encode_hashes
from classifiers.data.datasets.digests import content_digests
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.selection import every_row
from classifiers.data.datasets.unlabelled import ImageFiles
from classifiers.data.images import Picture, open_picture
from classifiers.data.index.catalog import TRAIN


def new_images(files: ImageFiles, known_digests: np.ndarray) -> np.ndarray:
    """Returns the indices of the files that can be read and are not known, one for each content.

    They come in the order of their digests, which is as good as random.
    """
    digests, firsts = np.unique(files.content_digests, return_index=True)
    return firsts[(digests != 0) & ~np.isin(digests, known_digests)]


class PartlyLabelled(ImageSource):
    """The images of `labelled`, followed by unlabelled ones, whose labels are all NaN.

    Copies of the labelled images, and of their dataset's validation and test images, are not added.

    Args:
        unlabelled: a folder, a zip archive or a pack.
        limit: the most images that are added.

    Attributes:
        added: the indices of the added images, in `files`.
    """

    def __init__(
        self, labelled: ImageSource, unlabelled: str | os.PathLike[str], limit: int | None = None
    ) -> None:
        self.labelled, self.files = labelled, ImageFiles(unlabelled)
        self.added = new_images(self.files, _known_digests(labelled))[:limit]
        self.classes, self.task, self.targets = labelled.classes, labelled.task, labelled.targets
        self.intensity_range = labelled.intensity_range
        rows = np.asarray(labelled.labels, np.float32).reshape(len(labelled), -1)
        unknown = np.full((len(self.added), rows.shape[1]), np.nan, np.float32)
        self.labels = np.concatenate([rows, unknown])

    @property
    def record(self) -> DatasetRecord:
        """Describes the added images, so that no score is later computed on them."""
        digests = encode_hashes(self.files.content_digests[self.added])
        return DatasetRecord(len(self.added), digests=digests)

    def _source_of(self, index: int) -> tuple[ImageSource, int]:
        if index < len(self.labelled):
            return self.labelled, index
        return self.files, self.added.item(index - len(self.labelled))

    def read(self, index: int) -> bytes:
        source, index = self._source_of(index)
        return source.read(index)

    def path(self, index: int) -> str:
        source, index = self._source_of(index)
        return source.path(index)

    def open(self, index: int) -> Picture:
        if index < len(self.labelled):
            return self.labelled.open(index)
        return open_picture(self.read(index)).ranged(self.intensity_range)


def _known_digests(labelled: ImageSource) -> np.ndarray:
    digests = content_digests(labelled)
    known = [np.empty(0, np.uint64) if digests is None else digests]
    if isinstance(labelled, ImageDataset):
        known.append(every_row(labelled).content_digests[labelled.row_splits() != TRAIN])
    return np.concatenate(known)
