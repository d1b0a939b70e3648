"""Unlabelled images from anywhere: files, folders, packs, Pillow images and arrays."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from classifiers.data.datasets.digest_cache import file_digests
from classifiers.data.datasets.file_digests import read_digests
from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.datasets.intensity import check_picture
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.images import Picture, budget, open_picture, read_file
from classifiers.data.images.deep import DeepView, is_deep_grey
from classifiers.data.images.general import decode, opened, pixels_of, view_of
from classifiers.data.images.jpeg import ORIENTATION_TAG
from classifiers.data.images.picture import DecodedPicture, DeepPicture
from classifiers.data.layouts.parquet import parquet_images
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.pack import is_pack
from classifiers.data.storage.remote.copies import with_urls
from classifiers.data.storage.walk import find_images
from classifiers.utils.errors import UnreadableImage, require

Item = tuple[str, Callable[[], Picture]]
_DEEP_TYPES = ("uint16", "int16", "int32", "float16", "float32", "float64")


class LooseImages(ImageSource):
    """In the order given, with each folder's images sorted. Images in memory are `<image N>`."""

    checks_range = False  # stop at an image of more than 8 bits whose range is in doubt

    def __init__(self, inputs: Any) -> None:
        self._items: list[Item] = []
        for name, open_image in _expand(inputs, DatasetOpener()):
            self._items.append((name or f"<image {len(self._items)}>", open_image))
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


def _expand(item: Any, opener: DatasetOpener) -> Iterator[Item]:
    if isinstance(item, str | os.PathLike):
        yield from _at_path(opener.local_path(item), opener)
    elif isinstance(item, bytes):
        yield "", functools.partial(open_picture, item)
    elif isinstance(item, Image.Image):
        # Read now: Pillow reads a file lazily, and not safely from two threads.
        try:
            if data := _undecoded(item):
                yield "", functools.partial(open_picture, data)
            else:
                picture = _from_pillow(item)
                yield "", lambda: picture
        except (OSError, ValueError) as error:
            yield "", functools.partial(_refuse, f"Pillow cannot load it ({error})")
    elif getattr(item, "ndim", 4) != 4:
        yield "", functools.partial(_from_array, item)
    elif isinstance(item, Iterable):
        for part in item:
            yield from _expand(part, opener)
    else:
        yield "", functools.partial(_refuse, f"a {type(item).__name__} is not an image")


def _at_path(path: str, opener: DatasetOpener) -> Iterator[Item]:
    if not (files := list(_files_at(path, opener))):
        yield path, functools.partial(_refuse, "the folder holds no images")
    yield from ((name, functools.partial(_from_reader, read)) for name, read in files)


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


def _from_reader(read: Callable[[], bytes]) -> Picture:
    return open_picture(read())


def _undecoded(image: Any) -> bytes | None:
    """The file of an image that is only opened, and unchanged, for a worker to decode in turn."""
    if isinstance(image, JpegImageFile) or image.tell():
        return None
    if not (getattr(image, "tile", None) and image.fp):
        return None
    image.fp.seek(0)
    data = image.fp.read()
    with contextlib.suppress(UnreadableImage), opened(data) as fresh:
        if _state(fresh) == _state(image):
            return data
    return None


def _state(image: Any) -> tuple:
    """All that can be changed without decoding. PNG's own `getexif` would decode."""
    return image.size, image.mode, image.tile, image.info, dict(Image.Image.getexif(image))


def _from_pillow(image: Image.Image) -> Picture:
    """A JPEG file is decoded at a reduced scale, so an image that is still just its file goes the
    same way, to give the same result."""
    if is_deep_grey(image):
        return DeepPicture(*view_of(image))
    if not isinstance(image, JpegImageFile) or image.tell():
        return DecodedPicture(*pixels_of(image))
    with contextlib.suppress(OSError):  # the file may be gone
        stream = image.fp if image.tile else None  # Pillow has not read its pixels yet
        if stream:
            stream.seek(0)
        picture = open_picture(data := stream.read() if stream else read_file(image.filename))
        orientation = image.getexif().get(ORIENTATION_TAG, 1)
        if (picture.width, picture.height, picture.orientation) == (*image.size, orientation) and (
            stream or np.array_equal(pixels_of(image)[0], decode(data)[0])
        ):
            return picture
    return DecodedPicture(*pixels_of(image))


def _from_array(item: Any) -> Picture:
    array = np.asarray(item)
    array = array[:, :, 0] if array.shape[2:] == (1,) else array
    is_deep = array.dtype.name in _DEEP_TYPES and array.shape[2:] in ((), (3,))
    is_plain = array.dtype == np.uint8 and array.shape[2:] in ((), (3,), (4,))
    if not (array.size and array.ndim > 1 and (is_deep or is_plain)):
        _refuse(
            "arrays must be H x W x 3 (or 1 or 4) uint8, or H x W x 3 (or 1) of 16 bits or floats, "
            f"not {array.shape} {array.dtype}"
        )
    budget.claim(budget.BYTES_PER_PIXEL * array.shape[0] * array.shape[1])
    if is_deep:
        return DeepPicture(DeepView(array), 1)
    return DecodedPicture(*pixels_of(Image.fromarray(array)))


def _refuse(reason: str) -> Picture:
    raise UnreadableImage(reason)
