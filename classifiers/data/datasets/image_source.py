"""`ImageSource`, the base class of datasets that the fast loader can read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from classifiers.checkpoint import Target
from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.data.datasets.file_digests import read_digests
from classifiers.data.images import Picture, open_picture
from classifiers.data.images.budget import within_budget
from classifiers.data.storage.places import Places
from classifiers.data.transforms.geometry import Transform
from classifiers.runtime.images.deep import IntensityRange
from classifiers.utils.sizes import shape_of


class ImageSource(Dataset):
    """A dataset that gives encoded images, so that the loader can decode only what it needs.

    A subclass sets `classes` and `labels`, and implements `read` and `path`. Both methods are
    called from several threads at once. A source is also an ordinary torch dataset of `(image,
    label)` pairs.

    Attributes:
        classes: the class names.
        labels: a class index for each image or, for multi-label data, a row of 0s and 1s. With
            `targets`, a row of floats. Among floats, NaN means unknown.
        targets: the predicted columns, for the tasks `regression` and `multi_output`.
        transform: a built-in `Transform`, or any callable that takes a Pillow image.
    """

    classes: list[str]
    labels: np.ndarray
    targets: Sequence[Target] = ()
    task: str = SINGLE_LABEL
    transform: Transform | Callable | None = None
    intensity_range: IntensityRange = None  # for images of more than 8 bits

    @property
    def range_in_use(self) -> IntensityRange:
        """The intensity range that applies: the transform's if it has one, or else the source's."""
        transform_range = (
            self.transform.intensity_range if isinstance(self.transform, Transform) else None
        )
        return transform_range or self.intensity_range

    def read(self, index: int) -> bytes:
        """Returns the bytes of the image file at `index`.

        Raises:
            OSError: if the image cannot be read.
        """
        raise NotImplementedError

    def path(self, index: int) -> str:
        """Returns the name under which the image at `index` appears in results and messages."""
        raise NotImplementedError

    @functools.cached_property
    def content_digests(self) -> np.ndarray:
        """A uint64 hash of each image's file, or 0 where the file cannot be read."""
        return read_digests(self.read, np.arange(len(self)))

    def open(self, index: int) -> Picture:
        """Returns the image at `index` as a `Picture`."""
        return open_picture(self.read(index)).ranged(self.intensity_range)

    def locate(self, indices: Sequence[int]) -> Places | None:
        """Returns where the images' bytes are stored, so that the C extension can read them.

        The result is None if the images must go through `open`.
        """
        return None

    def label_tensor(self, indices: int | Sequence[int]) -> torch.Tensor:
        """Returns labels as a batch has them: rows of floats as float32, and others as int64."""
        are_floats = self.labels.ndim == 2 and self.labels.dtype.kind == "f"
        return torch.from_numpy(self.labels[indices].astype(np.float32 if are_floats else np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return within_budget(self._transformed, index)

    def _transformed(self, index: int) -> tuple[Any, Any]:
        label, picture, transform = self.labels[index], self.open(index), self.transform
        label = self.label_tensor(index) if label.ndim else int(label)
        if isinstance(transform, Transform):
            out = np.empty((3, *shape_of(transform.size)), np.uint8)
            transform.draw(picture, int(torch.randint(2**62, ())), out)
            return torch.from_numpy(out), label
        image = Image.fromarray(picture.upright())
        return (transform(image) if transform else image), label
