"""An image whose size is known, and whose pixels are decoded only where they are asked for."""

import os
import re

import numpy as np

from classifiers.data.images import budget, general, jpeg
from classifiers.data.images.colour import Region, RgbView
from classifiers.data.images.deep import OWN_RANGE, DeepView, IntensityRange
from classifiers.errors import UnreadableImage

GIANT_PIXELS = 100_000_000  # a larger image is never held whole as RGB only to be shrunk
_GIANT_DETAIL = 16  # times the detail needed, which keeps a giant close to its exact resizing
_LEGIBLE_CONTRAST = 1 / 4

# What makes stored pixels upright, by EXIF orientation: (transpose, then mirror, then upend).
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_RAW_HEADER = re.compile(rb"P6\n([1-9]\d{0,8}) ([1-9]\d{0,8})\n255\n")


def turn_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of H x W x 3 `pixels`."""
    transpose, mirror, upend = ORIENTATIONS[orientation]
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return pixels[:: -1 if upend else 1, :: -1 if mirror else 1]


class Picture:
    """`width`, `height` and regions are as stored; `size` is as seen."""

    width: int
    height: int
    orientation: int

    @property
    def size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def reduction(self, spare: float) -> int:
        """The factor to shrink by while decoding, when there is `spare` times the detail needed."""
        return 1

    def region(self, region: Region, reduction: int) -> np.ndarray:
        """Pixels of the image shrunk by `reduction`, valid until this thread's next call."""
        raise NotImplementedError

    def ranged(self, intensity_range: IntensityRange) -> "Picture":
        """With these values as black and white, if it has more than 8 bits. None is no change."""
        return self

    def legible(self) -> "Picture":
        """For people: in its own range, if it has more than 8 bits and would be dim."""
        return self

    def whole(self, reduction: int = 1) -> np.ndarray:
        right, bottom = -(-self.width // reduction), -(-self.height // reduction)
        return self.region((0, 0, right, bottom), reduction)

    def upright(self) -> np.ndarray:
        """All of it, in memory of its own."""
        return turn_upright(self.whole(), self.orientation).copy()


class DecodedPicture(Picture):
    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        self.pixels, self.orientation = pixels, orientation
        self.height, self.width = pixels.shape[:2]

    def region(self, region: Region, reduction: int) -> np.ndarray:
        left, top, right, bottom = region
        return self.pixels[top:bottom, left:right]


class GiantPicture(Picture):
    """Stays in Pillow's form, which for a scan or a mask is a byte a pixel."""

    def __init__(self, view: RgbView, orientation: int) -> None:
        self.view, self.orientation = view, orientation
        self.width, self.height = view.size
        view.region((0, 0, 1, 1))  # a mode that cannot be converted fails now

    def reduction(self, spare: float) -> int:
        return max(int(spare / _GIANT_DETAIL), 1)

    def region(self, region: Region, reduction: int) -> np.ndarray:
        return self.view.region(region, reduction)


class DeepPicture(GiantPicture):
    """Keeps values of more than 8 bits, so that any range can still be chosen."""

    view: DeepView

    def reduction(self, spare: float) -> int:
        return super().reduction(spare) if self.width * self.height > GIANT_PIXELS else 1

    def ranged(self, intensity_range: IntensityRange) -> "DeepPicture":
        if intensity_range is None:
            return self
        return DeepPicture(self.view.ranged(intensity_range), self.orientation)

    def legible(self) -> Picture:
        is_dim = self.view.levels().contrast < _LEGIBLE_CONTRAST
        return self.ranged(OWN_RANGE) if is_dim and self.view.span[0] < self.view.span[1] else self


class JpegPicture(Picture):
    def __init__(self, data: bytes, header: jpeg.Header) -> None:
        self.data, self.header = data, header
        self.width, self.height, self.orientation = header[:3]

    def reduction(self, spare: float) -> int:
        spare /= self.header.uneven
        return 1 if spare < 2 else 2 if spare < 4 else 4 if spare < 8 else 8

    def region(self, region: Region, reduction: int) -> np.ndarray:
        left, top, right, bottom = region
        fixed = len(self.data) + self.header.buffered
        try:
            if jpeg.library():
                budget.claim(fixed + budget.BYTES_PER_PIXEL * (right - left) * (bottom - top))
                return jpeg.decode_region(self.data, self.header, region, reduction)
        except jpeg.JpegError:
            pass
        budget.claim(fixed + budget.BYTES_PER_PIXEL * self.width * self.height // reduction**2)
        pixels, _ = general.decode(self.data, reduction)
        if pixels.shape[:2] != (-(-self.height // reduction), -(-self.width // reduction)):
            raise UnreadableImage("damaged (its headers disagree on its size)")
        return DecodedPicture(pixels).region(region, 1)


def open_picture(data: bytes) -> Picture:
    """Goes by content. This, and reading its pixels, raise `UnreadableImage` and nothing else."""
    if header := jpeg.read_header(data):
        general.check_size(header.width, header.height)
        if header.plain:
            return JpegPicture(data, header)
        return _decode(data, header.orientation)
    if raw := _RAW_HEADER.match(data):  # binary PPM needs no decoding
        width, height = int(raw[1]), int(raw[2])
        if len(data) - raw.end() == width * height * 3:
            budget.claim(budget.BYTES_PER_PIXEL * width * height)
            return DecodedPicture(np.ndarray((height, width, 3), np.uint8, data, raw.end()))
    return _decode(data)


def _decode(data: bytes, orientation: int | None = None) -> Picture:
    with general.opened(data) as image:
        view, found = general.view_of(image, data)
        if isinstance(view, DeepView):
            return DeepPicture(view, orientation or found)
        if image.width * image.height > GIANT_PIXELS:
            return GiantPicture(view, orientation or found)
        return DecodedPicture(view.region((0, 0, *image.size)), orientation or found)


def read_file(path: str | bytes | os.PathLike[str]) -> bytes:
    """In four system calls, where `open().read()` makes seven that each hand over the GIL."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang us
        try:
            size = os.fstat(descriptor).st_size
            if size > budget.ALLOWANCE:  # all, so that it need not wait again with the file in hand
                budget.claim(budget.TOTAL)
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UnreadableImage(error.strerror) from error


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """The upright picture in a file, as an H x W x 3 uint8 RGB array."""
    try:
        return open_picture(read_file(path)).upright()
    except UnreadableImage as error:
        raise UnreadableImage(f"Cannot read {os.fspath(path)}: {error}") from error
