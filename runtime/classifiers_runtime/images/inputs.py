"""Turns whatever a caller passes as images into named pictures, which are opened on demand."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..errors import UnreadableImage
from . import memory
from .deep import DeepView, is_deep_grey
from .general import decode, opened, pixels_of, view_of
from .jpeg_header import ORIENTATION_TAG
from .picture import DecodedPicture, DeepPicture, Picture

Item = tuple[str, Callable[[], Picture]]  # an image's name, and the function that opens it
File = tuple[str, Callable[[], bytes]]  # a file's path, and the function that reads it
_DEEP_TYPES = ("uint16", "int16", "int32", "float16", "float32", "float64")


@dataclass(frozen=True)
class InputReader:
    """Takes paths, encoded bytes, Pillow images, arrays, and any iterable of these.

    Attributes:
        locate: gives the absolute path for a place that the caller names.
        files_at: lists the image files at such a path, which may itself be one.
    """

    locate: Callable[[Any], str]
    files_at: Callable[[str], Iterable[File]]
    open_picture: Callable[[bytes], Picture]

    def items(self, inputs: Any) -> list[Item]:
        """Returns the images in the order given. Those in memory are called `<image N>`."""
        items = enumerate(self._expand(inputs))
        return [(name or f"<image {n}>", open_image) for n, (name, open_image) in items]

    def _expand(self, item: Any) -> Iterator[Item]:
        if isinstance(item, str | os.PathLike):
            if not (files := list(self.files_at(place := self.locate(item)))):
                yield place, functools.partial(_refuse, "the folder holds no images")
            yield from ((path, functools.partial(self._open_file, read)) for path, read in files)
        elif isinstance(item, bytes):
            yield "", functools.partial(self.open_picture, item)
        elif isinstance(item, Image.Image):
            yield "", self._read_pillow(item)
        elif getattr(item, "ndim", 4) != 4:
            yield "", functools.partial(_from_array, item)
        elif isinstance(item, Iterable):
            for part in item:
                yield from self._expand(part)
        else:
            yield "", functools.partial(_refuse, f"a {type(item).__name__} is not an image")

    def _open_file(self, read: Callable[[], bytes]) -> Picture:
        return self.open_picture(read())

    def _read_pillow(self, image: Image.Image) -> Callable[[], Picture]:
        """Reads now, since Pillow reads a file lazily, and not safely from two threads."""
        try:
            if data := _undecoded(image):
                return functools.partial(self.open_picture, data)
            picture = _from_pillow(image, self.open_picture)
        except (OSError, ValueError) as error:
            return functools.partial(_refuse, f"Pillow cannot load it ({error})")
        return lambda: picture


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


def _from_pillow(image: Image.Image, open_picture: Callable[[bytes], Picture]) -> Picture:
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
        picture = open_picture(
            data := stream.read() if stream else Path(os.fsdecode(image.filename)).read_bytes()
        )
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
    memory.claim(memory.BYTES_PER_PIXEL * array.shape[0] * array.shape[1])
    if is_deep:
        return DeepPicture(DeepView(array), 1)
    return DecodedPicture(*pixels_of(Image.fromarray(array)))


def _refuse(reason: str) -> Picture:
    raise UnreadableImage(reason)
