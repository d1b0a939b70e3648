"""`Picture`, an image that is decoded only as far as needed, and `open_picture`."""

import re

import numpy as np

from ..errors import UnreadableImage
from . import dicom, general, memory
from .colour import Region, RgbView
from .deep import OWN_RANGE, DeepView, IntensityRange
from .dicom_file import is_dicom
from .jpeg_header import Header, read_header

GIANT_PIXELS = 100_000_000  # a larger image is converted to RGB and shrunk tile by tile
# A giant is reduced to no less than this many times the output's size, which keeps the result close
# to an exact resize.
_GIANT_OVERSAMPLING = 16
_LEGIBLE_CONTRAST = 1 / 4

# How to turn the stored pixels upright, for each EXIF orientation: whether to transpose them, then
# flip them horizontally, then flip them vertically.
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
    """Applies an EXIF orientation to H x W x 3 `pixels`, and returns a view."""
    transpose, mirror, flip_vertically = ORIENTATIONS[orientation]
    pixels = pixels.swapaxes(0, 1) if transpose else pixels
    return pixels[:: -1 if flip_vertically else 1, :: -1 if mirror else 1]


class Picture:
    """An image whose size is known, and whose pixels are decoded on demand.

    `width`, `height` and regions refer to the pixels as the file stores them. `size` is the width
    and height after the EXIF orientation has been applied.
    """

    width: int
    height: int
    orientation: int

    @property
    def size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def reduction(self, max_factor: float) -> int:
        """Returns the factor to shrink by while decoding, given that `max_factor` is acceptable."""
        return 1

    def region(self, region: Region, reduction: int) -> np.ndarray:
        """Returns a region of the image shrunk by `reduction`, as an H x W x 3 uint8 array.

        The array is valid only until this thread's next call.
        """
        raise NotImplementedError

    def ranged(self, intensity_range: IntensityRange) -> "Picture":
        """Returns the picture with `intensity_range` as its black and white.

        An 8-bit picture is unchanged, and so is any picture if the range is None.
        """
        return self

    def legible(self) -> "Picture":
        """Returns the picture for display, stretched if it has more than 8 bits and is dim."""
        return self

    def whole(self, reduction: int = 1) -> np.ndarray:
        right, bottom = -(-self.width // reduction), -(-self.height // reduction)
        return self.region((0, 0, right, bottom), reduction)

    def upright(self) -> np.ndarray:
        """Returns the whole upright image as a new H x W x 3 uint8 array."""
        return turn_upright(self.whole(), self.orientation).copy()


class DecodedPicture(Picture):
    """A picture whose RGB pixels are already in memory."""

    def __init__(self, pixels: np.ndarray, orientation: int = 1) -> None:
        self.pixels, self.orientation = pixels, orientation
        self.height, self.width = pixels.shape[:2]

    def region(self, region: Region, reduction: int) -> np.ndarray:
        left, top, right, bottom = region
        return self.pixels[top:bottom, left:right]


class GiantPicture(Picture):
    """A very large picture, which is converted to RGB only region by region.

    It stays in Pillow's format, which takes only one byte per pixel for a greyscale scan or a mask.
    """

    def __init__(self, view: RgbView, orientation: int) -> None:
        self.view, self.orientation = view, orientation
        self.width, self.height = view.size
        view.region((0, 0, 1, 1))  # a mode that cannot be converted fails now

    def reduction(self, max_factor: float) -> int:
        return max(int(max_factor / _GIANT_OVERSAMPLING), 1)

    def region(self, region: Region, reduction: int) -> np.ndarray:
        return self.view.region(region, reduction)


class DeepPicture(GiantPicture):
    """Keeps values of more than 8 bits, so that any range can still be chosen."""

    view: DeepView

    def reduction(self, max_factor: float) -> int:
        return super().reduction(max_factor) if self.width * self.height > GIANT_PIXELS else 1

    def ranged(self, intensity_range: IntensityRange) -> "DeepPicture":
        if intensity_range is None:
            return self
        return DeepPicture(self.view.ranged(intensity_range), self.orientation)

    def legible(self) -> Picture:
        is_dim = self.view.levels().contrast < _LEGIBLE_CONTRAST
        return self.ranged(OWN_RANGE) if is_dim and self.view.span[0] < self.view.span[1] else self


class JpegPicture(Picture):
    """A JPEG that is still encoded, so that a region can be decoded at a reduced scale."""

    def __init__(self, data: bytes, header: Header) -> None:
        self.data, self.header = data, header
        self.width, self.height, self.orientation = header[:3]

    def reduction(self, max_factor: float) -> int:
        max_factor /= self.header.uneven
        return 1 if max_factor < 2 else 2 if max_factor < 4 else 4 if max_factor < 8 else 8

    def region(self, region: Region, reduction: int) -> np.ndarray:
        overhead = len(self.data) + self.header.buffered
        memory.claim(overhead + memory.BYTES_PER_PIXEL * self.width * self.height // reduction**2)
        pixels, _ = general.decode(self.data, reduction)
        if pixels.shape[:2] != (-(-self.height // reduction), -(-self.width // reduction)):
            raise UnreadableImage("damaged (its headers disagree on its size)")
        return DecodedPicture(pixels).region(region, 1)


def open_picture(data: bytes, jpeg_type: type[JpegPicture] = JpegPicture) -> Picture:
    """Opens the bytes of an image file, whose format is recognised by its content.

    Args:
        jpeg_type: the class that decodes an ordinary JPEG.

    Raises:
        UnreadableImage: if the bytes are not a supported image. Reading the picture's pixels may
            also raise this, and raises nothing else.
    """
    if header := read_header(data):
        general.check_size(header.width, header.height)
        if header.plain:
            return jpeg_type(data, header)
        return _decode(data, header.orientation)
    if raw := _RAW_HEADER.match(data):  # binary PPM needs no decoding
        width, height = int(raw[1]), int(raw[2])
        if len(data) - raw.end() == width * height * 3:
            memory.claim(memory.BYTES_PER_PIXEL * width * height)
            return DecodedPicture(np.ndarray((height, width, 3), np.uint8, data, raw.end()))
    if is_dicom(data):  # before Pillow, since its preamble may be a TIFF header
        return _picture_of(dicom.view_of(data), 1)
    return _decode(data)


def _decode(data: bytes, orientation: int | None = None) -> Picture:
    with general.opened(data) as image:
        view, exif_orientation = general.view_of(image, data)
        return _picture_of(view, orientation or exif_orientation)


def _picture_of(view: RgbView, orientation: int) -> Picture:
    if isinstance(view, DeepView):
        return DeepPicture(view, orientation)
    if view.size[0] * view.size[1] > GIANT_PIXELS:
        return GiantPicture(view, orientation)
    return DecodedPicture(view.region((0, 0, *view.size)), orientation)
