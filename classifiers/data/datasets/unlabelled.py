"""Unlabelled images from anywhere: files, folders, packs, Pillow images and arrays."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from classifiers.data.datasets.digest_cache import file_digests
from classifiers.data.datasets.file_digests import read_digests
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.images import Picture, open_picture
from classifiers.data.layouts.parquet import parquet_images
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.pack import is_pack
from classifiers.data.storage.remote.copies import with_urls
from classifiers.data.storage.walk import find_images
from classifiers.runtime.images.extent import check_picture
from classifiers.runtime.images.inputs import InputReader
from classifiers.utils.errors import require


class LooseImages(ImageSource):
    """In the order given, with each folder's images sorted. Images in memory are `<image N>`."""

    checks_range = False  # stop at an image of more than 8 bits whose range is in doubt

    def __init__(self, inputs: Any) -> None:
        opener = DatasetOpener()
        reader = InputReader(opener.local_path, lambda path: _files_at(path, opener), open_picture)
        self._items = reader.items(inputs)
        self.classes, self.labels = [], np.zeros(len(self._items), np.int32)

    def path(self, index: int) -> str:
        return with_urls(self._items[index][0])

    def open(self, index: int) -> Picture:
        picture = self._items[index][1]()
        if self.checks_range:
            check_picture(self.path(index), picture, self.range_in_use)
        return picture.ranged(self.intensity_range)


class ImageFiles(ImageSource):
    """The image files in a folder, an archive or a pack. Unlike `LooseImages`, it has digests."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        opener = DatasetOpener()
        self._root = opener.local_path(place)
        self._files = list(_files_at(self._root, opener))
        exists = os.path.exists(self._root) or storage_at(self._root).is_folder(self._root)
        require(
            exists and self._files, f"{place} {'holds no images' if exists else 'does not exist'}."
        )
        self.classes, self.labels = [], np.zeros(len(self._files), np.int32)

    def path(self, index: int) -> str:
        return with_urls(self._files[index][0])

    def read(self, index: int) -> bytes:
        return self._files[index][1]()

    @functools.cached_property
    def content_digests(self) -> np.ndarray:
        paths = [path for path, _ in self._files]
        if paths and os.path.isfile(paths[0]) and os.path.isfile(paths[-1]):
            return file_digests(self._root, paths)  # these are cached
        return read_digests(self.read, np.arange(len(self)))


def _files_at(path: str, opener: DatasetOpener) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if os.path.isdir(path) and is_pack(path):
        pack = ImageDataset(path, "all", opener=opener)
        yield from ((pack.path(n), functools.partial(pack.read, n)) for n in range(len(pack)))
        return
    storage = storage_at(path)
    if rows := list(parquet_images(path)):
        yield from rows
        return
    files = [path]
    if storage.is_folder(path):
        files = [os.path.join(path, name) for name in find_images(storage, path, "")]
    yield from ((file, functools.partial(storage.read, file)) for file in files)
