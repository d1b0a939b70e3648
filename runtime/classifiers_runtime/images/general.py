"""Decodes images with Pillow, which recognises each format by the file's content.

This is the general decoder: it takes every image that the fast JPEG decoder does not.
"""

import contextlib
import functools
import io
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin, UnidentifiedImageError, features

from ..errors import UnreadableImage, install_hint
from . import memory
from .colour import RgbView
from .deep import DeepView, as_array, is_deep_grey
from .dicom_file import SIGNATURE_END, has_dicom_signature
from .jpeg_header import ORIENTATION_TAG

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
SIGNATURE_BYTES = SIGNATURE_END  # the start of a file that is enough to recognise an image
# Pillow's other formats are left out: some start other programs, and some have no signature.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_AVIF = rb"....ftyp(avi[fs]|m[is]f1.{4,20}avi[fs])"
_HEIC = rb"....ftyp(he[iv][cxms]|m[is]f1)"
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s+[\d#]"
    rb"|....jP  |" + _AVIF + b"|" + _HEIC,
    re.DOTALL,
)
# The peak memory per pixel, in bytes, of the decoders that keep whole copies of the image.
_PEAK_BYTES_PER_PIXEL = {"WEBP": 22, "JPEG2000": 25, "AVIF": 22, "HEIF": 22}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's names for how a file stores it
_DEEP_COLOUR_BYTES = 22  # the peak memory per pixel
_DEEP_JPEG = re.compile(rb"\xff[\xc1-\xc3]\0[\x0b\x11]([\x09-\x10])")
# For Pillow's row pointers and the resizing filters, which matter in a very thin image.
_BYTES_PER_LINE = 64


class TooManyPixels(UnreadableImage):
    """An image has more than `MAX_PIXELS`."""


def has_image_signature(head: bytes) -> bool:
    return bool(_SIGNATURE.match(head)) or has_dicom_signature(head)


@functools.cache
def _formats() -> tuple[str, ...]:
    # Pillow's limit is below the sizes that real cameras produce. `check_size` replaces its
    # warning.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    Image.init()
    has_avif = "avif" in features.get_supported_modules()
    if not has_avif:
        with contextlib.suppress(ImportError):
            import pillow_avif  # noqa: F401

            has_avif = True
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN and (has_avif or name != "AVIF"))


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooManyPixels(f"{width} x {height} is beyond the limit of {MAX_PIXELS:,} pixels")


def decode(data: bytes, reduction: int = 1) -> tuple[np.ndarray, int]:
    """Returns the first frame's RGB pixels, not yet turned upright, and its EXIF orientation.

    Only a JPEG can be decoded with a `reduction` above 1.
    """
    with opened(data, reduction) as image:
        return pixels_of(image)


@contextlib.contextmanager
def opened(data: bytes, reduction: int = 1) -> Iterator[Image.Image]:
    """Opens an image with Pillow, once the memory budget allows decoding it.

    Any failure, including one inside the `with` block, is raised as `UnreadableImage`.
    """
    try:
        image = _open(data, reduction)
        per_pixel = _PEAK_BYTES_PER_PIXEL.get(image.format or "", memory.BYTES_PER_PIXEL)
        per_pixel = _DEEP_COLOUR_BYTES if _is_deep_colour(image) else per_pixel
        size = per_pixel * image.width * image.height + _BYTES_PER_LINE * sum(image.size)
        if size + len(data) > memory.ALLOWANCE:
            del image  # merely opening an animation can fill a canvas
            memory.claim(size + len(data))
            image = _open(data, reduction)
        with image:
            yield image
    except UnreadableImage:
        raise
    except UnidentifiedImageError:
        raise UnreadableImage(_why_unreadable(data)) from None
    except Image.DecompressionBombError:
        raise TooManyPixels(f"beyond the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # a damaged file can make Pillow's parsers raise nearly anything
        raise UnreadableImage(f"damaged or truncated ({error})") from error


def _open(data: bytes, reduction: int) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_formats())
    check_size(*image.size)
    if reduction > 1:
        image.draft(None, (image.width // reduction, image.height // reduction))
    return image


def missing_decoder(data: bytes) -> str | None:
    """Says what to install if `data` is in a format whose decoder is missing, or returns None."""
    if re.match(_AVIF, data, re.DOTALL):
        if "AVIF" not in _formats():
            return f"AVIF needs {install_hint('avif', 'pillow-avif-plugin')}"
    elif re.match(_HEIC, data, re.DOTALL) and "HEIF" not in _formats():
        return f"HEIC needs {install_hint('heic', 'pillow-heif')}"
    return None


def _why_unreadable(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if advice := missing_decoder(data):
        return advice
    if data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "an HTML or XML page, not an image"
    if kind := _unsupported_kind(data):
        return f"{kind} is not supported; convert it to a PNG, or a TIFF with one channel"
    return "damaged or truncated" if has_image_signature(data) else "not an image in a known format"


def _unsupported_kind(data: bytes) -> str | None:
    """Describes an intact JPEG or TIFF of a kind that Pillow cannot open, or returns None."""
    if data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9"):
        frame = _DEEP_JPEG.search(data.partition(b"\xff\xda")[0])
        return f"a {frame[1][0]}-bit JPEG" if frame else None
    tiff = TiffImagePlugin
    with contextlib.suppress(Exception):  # no TIFF, or a damaged one
        tags = tiff.ImageFileDirectory_v2(data[: 16 if data[2] == ord("+") else 8])
        (stream := io.BytesIO(data)).seek(tags.next)
        tags.load(stream)
        starts = tags.get(tiff.STRIPOFFSETS) or tags[tiff.TILEOFFSETS]
        lengths = tags.get(tiff.STRIPBYTECOUNTS) or tags[tiff.TILEBYTECOUNTS]
        is_whole = max(map(sum, zip(starts, lengths))) <= len(data)
        if is_whole and tags[tiff.IMAGEWIDTH] and tags[tiff.IMAGELENGTH]:
            channels, bits = tags.get(tiff.SAMPLESPERPIXEL, 1), tags[tiff.BITSPERSAMPLE][0]
            numbers = "floats" if 3 in tags.get(tiff.SAMPLEFORMAT, ()) else "integers"
            return f"this kind of TIFF ({channels} x {bits}-bit {numbers} a pixel)"
    return None


def is_deep(data: bytes) -> bool:
    """Whether the image has more than 8 bits per channel. Only its header is read."""
    if data.startswith(b"\xff\xd8"):
        return False
    with opened(data) as image:
        return is_deep_grey(image) or _is_deep_colour(image)


def _is_deep_colour(image: Any) -> bool:
    """Whether the image has 16-bit colour. Call it before loading, which discards that fact."""
    return image.format in ("PNG", "TIFF") and any(
        _DEEP_COLOUR.search(str(tile[3])) for tile in image.tile[:1]
    )


def _low_bytes(data: bytes) -> Image.Image:
    """Decodes the low bytes of a 16-bit colour image.

    Pillow keeps only the high byte of each value. When it is given the wrong byte order, it keeps
    the low byte instead.
    """
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return swapped(arguments[0]), *arguments[1:]
        return _DEEP_COLOUR.sub(lambda match: match[1] + opposite[match[2]], arguments)

    image: Any = _open(data, 1)
    make = getattr(image.tile[0], "_make", tuple)  # named tuples in later versions
    image.tile = [make((*tile[:3], swapped(tile[3]))) for tile in image.tile]
    image.load()
    return image


def view_of(image: Image.Image, data: bytes | None = None) -> tuple[RgbView, int]:
    """Decodes a Pillow image, and returns a view of it and its EXIF orientation.

    `data` is the content of the image's file. Without it, 16-bit colour is reduced to 8 bits.
    """
    is_deep_colour, orientation = data and _is_deep_colour(image), _load(image)
    if data and is_deep_colour:
        values = as_array(image)[:, :, :3].astype(np.uint16)
        values <<= 8
        values |= as_array(_low_bytes(data))[:, :, :3]
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        return DeepView(values, as_array(alpha) if alpha else None), orientation
    return DeepView.of_grey(image) if is_deep_grey(image) else RgbView(image), orientation


def _load(image: Image.Image) -> int:
    """Decodes a Pillow image, and returns its EXIF orientation."""
    image.load()  # first, because Pillow turns TIFFs upright as it loads them
    orientation: Any = None
    with contextlib.suppress(Exception):  # damaged EXIF does not spoil the picture
        orientation = image.getexif().get(ORIENTATION_TAG)
    return int(orientation) if orientation in range(1, 9) else 1


def pixels_of(image: Image.Image) -> tuple[np.ndarray, int]:
    """Returns a Pillow image of any mode as H x W x 3 uint8, and its EXIF orientation."""
    view, orientation = view_of(image)
    return view.region((0, 0, *view.size)), orientation
