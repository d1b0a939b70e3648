"""The general decoder: any format that Pillow knows by its content, as 8-bit RGB."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError, features

from classifiers.data.images import budget
from classifiers.data.images.colour import RgbView
from classifiers.data.images.jpeg import ORIENTATION_TAG
from classifiers.errors import UnreadableImage, install_hint

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million

# Not every format of Pillow's: some start other programs, and some have no signature.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_AVIF = rb"....ftyp(avi[fs]|m[is]f1.{4,20}avi[fs])"
_HEIC = rb"....ftyp(he[iv][cxms]|m[is]f1)"
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s+[\d#]"
    rb"|....jP  |" + _AVIF + b"|" + _HEIC,
    re.DOTALL,
)
# Bytes a pixel at the peak, for the decoders that keep whole copies of their own.
_COSTLY = {"WEBP": 22, "JPEG2000": 25, "AVIF": 22, "HEIF": 22}
_BYTES_PER_LINE = 64  # Pillow's row pointers and the resizing filters, which count in a thin image


def has_image_signature(head: bytes) -> bool:
    return bool(_SIGNATURE.match(head))


@functools.cache
def _formats() -> tuple[str, ...]:
    # Pillow's own limit is below real cameras' sizes, and `check_size` stands in for its warning.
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
        raise UnreadableImage(f"{width} x {height} is beyond the limit of {MAX_PIXELS:,} pixels")


def decode(data: bytes, reduction: int = 1) -> tuple[np.ndarray, int]:
    """The first frame as stored, and its EXIF orientation. Only a JPEG takes a `reduction`."""
    with opened(data, reduction) as image:
        return pixels_of(image)


@contextlib.contextmanager
def opened(data: bytes, reduction: int = 1) -> Iterator[Image.Image]:
    """Pillow's image, once there is room to decode it. Any failure is an `UnreadableImage`."""
    try:
        image = _open(data, reduction)
        per_pixel = _COSTLY.get(image.format or "", budget.BYTES_PER_PIXEL)
        size = per_pixel * image.width * image.height + _BYTES_PER_LINE * sum(image.size)
        if size + len(data) > budget.ALLOWANCE:
            del image  # merely opening an animation can fill a canvas
            budget.claim(size + len(data))
            image = _open(data, reduction)
        with image:
            yield image
    except UnreadableImage:
        raise
    except UnidentifiedImageError:
        raise UnreadableImage(_describe(data)) from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"beyond the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # a damaged file can make Pillow's parsers raise nearly anything
        raise UnreadableImage(f"damaged or truncated ({error})") from error


def _open(data: bytes, reduction: int) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_formats())
    check_size(*image.size)
    if reduction > 1:
        image.draft(None, (image.width // reduction, image.height // reduction))
    return image


def _describe(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if re.match(_AVIF, data, re.DOTALL):
        if "AVIF" not in _formats():
            return f"AVIF needs {install_hint('avif', 'pillow-avif-plugin')}"
    elif re.match(_HEIC, data, re.DOTALL) and "HEIF" not in _formats():
        return f"HEIC needs {install_hint('heic', 'pillow-heif')}"
    if data[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "an HTML or XML page, not an image"
    return "damaged or truncated" if has_image_signature(data) else "not an image in a known format"


def load(image: Image.Image) -> int:
    """Decodes a Pillow image, and returns its EXIF orientation."""
    image.load()  # first, because Pillow turns TIFFs upright as it loads them
    orientation: Any = None
    with contextlib.suppress(Exception):  # damaged EXIF does not spoil the picture
        orientation = image.getexif().get(ORIENTATION_TAG)
    return int(orientation) if orientation in range(1, 9) else 1


def pixels_of(image: Image.Image) -> tuple[np.ndarray, int]:
    """A Pillow image of any mode as H x W x 3 bytes, and its EXIF orientation."""
    orientation = load(image)
    return RgbView(image).region((0, 0, *image.size)), orientation
