"""Reads image files and opens them as pictures, with libjpeg-turbo for JPEGs."""

import os

import numpy as np

from classifiers.data import limits
from classifiers.data.images import jpeg
from classifiers.data.images.large_files import admit_large_file
from classifiers.runtime.images import general, memory, picture
from classifiers.runtime.images.colour import Region
from classifiers.runtime.images.picture import Picture
from classifiers.utils.errors import UnreadableImage


class TurboJpegPicture(picture.JpegPicture):
    """Decodes only the region that is needed, where libjpeg-turbo can."""

    def region(self, region: Region, reduction: int) -> np.ndarray:
        left, top, right, bottom = region
        overhead = len(self.data) + self.header.buffered
        try:
            if jpeg.library():
                memory.claim(overhead + memory.BYTES_PER_PIXEL * (right - left) * (bottom - top))
                return jpeg.decode_region(self.data, self.header, region, reduction)
        except jpeg.JpegError:
            pass
        return super().region(region, reduction)


def open_picture(data: bytes) -> Picture:
    """Opens the bytes of an image file. Raises `UnreadableImage` if they are no supported image."""
    return picture.open_picture(data, TurboJpegPicture)


def read_file(path: str | bytes | os.PathLike[str]) -> bytes:
    """Returns the bytes of a file, or raises `UnreadableImage`.

    It makes four system calls where `open().read()` makes seven. That matters because each call
    hands the GIL to another thread.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang us
        try:
            size = os.fstat(descriptor).st_size
            if size > memory.ALLOWANCE:
                head = os.pread(descriptor, general.SIGNATURE_BYTES, 0)
                admit_large_file(head, size, limits.MAX_IMAGE_BYTES)
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UnreadableImage(error.strerror or str(error)) from error


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Reads and decodes an image file.

    Args:
        path: the file, in any supported format.

    Returns:
        The upright image, as an H x W x 3 uint8 RGB array.

    Raises:
        UnreadableImage: if the file is missing, damaged or not an image.
    """
    try:
        return open_picture(read_file(path)).upright()
    except UnreadableImage as error:
        raise UnreadableImage(f"Cannot read {os.fspath(path)}: {error}") from error
