"""Unlabelled images from anywhere: files, folders, packs, Pillow images and arrays."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from classifiers.data.images import Picture, budget, open_picture, read_file
from classifiers.data.images.deep import DeepView, is_deep_grey
from classifiers.data.images.general import decode, opened, pixels_of, view_of
from classifiers.data.images.jpeg import ORIENTATION_TAG
from classifiers.data.images.picture import DecodedPicture, DeepPicture
from classifiers.data.sources import storage
from classifiers.data.sources.dataset import ImageDataset
from classifiers.data.sources.fetching import with_urls
from classifiers.data.sources.opening import resolve_root
from classifiers.data.sources.parquet import parquet_images
from classifiers.data.sources.shards import is_pack
from classifiers.data.sources.source import ImageSource
from classifiers.data.sources.walk import find_images
from classifiers.errors import UnreadableImage

Item = tuple[str, Callable[[], Picture]]
_DEEP_TYPES = ("uint16", "int16", "int32", "float16", "float32", "float64")


class LooseImages(ImageSource):
    """In the order given, with each folder's images sorted. Images in memory are `<image N>`."""

    def __init__(self, inputs: Any) -> None:
        self._items: list[Item] = []
        for name, opener in _expand(inputs):
            self._items.append((name or f"<image {len(self._items)}>", opener))
        self.classes, self.labels = [], np.zeros(len(self._items), np.int32)

    def path(self, index: int) -> str:
        return with_urls(self._items[index][0])

    def open(self, index: int) -> Picture:
        return self._items[index][1]().ranged(self.intensity_range)


def _expand(item: Any) -> Iterator[Item]:
    if isinstance(item, str | os.PathLike):
        yield from _at_path(resolve_root(item))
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
            yield from _expand(part)
    else:
        yield "", functools.partial(_refuse, f"a {type(item).__name__} is not an image")


def _at_path(path: str) -> Iterator[Item]:
    if os.path.isdir(path) and is_pack(path):
        pack = ImageDataset(path, "all")
        yield from ((pack.path(n), functools.partial(pack.open, n)) for n in range(len(pack)))
        return
    if rows := list(parquet_images(path)):
        yield from ((name, functools.partial(_from_reader, read)) for name, read in rows)
        return
    files = (
        [os.path.join(path, n) for n in find_images(path, "")]
        if storage.is_folder(path)
        else [path]
    )
    if not files:
        yield path, functools.partial(_refuse, "the folder holds no images")
    yield from ((file, functools.partial(_from_file, file)) for file in files)


def _from_reader(read: Callable[[], bytes]) -> Picture:
    return open_picture(read())


def _from_file(path: str) -> Picture:
    return open_picture(storage.read(path))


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
