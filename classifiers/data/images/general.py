"""The general decoder: any format that Pillow knows by its content, as 8-bit RGB."""

import contextlib
import functools
import io
import re
import warnings
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError, features

from classifiers.data.images.jpeg import ORIENTATION_TAG
from classifiers.errors import UnreadableImage, install_hint

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
BACKGROUND = (255, 255, 255)  # shows through transparent pixels

# Not every format of Pillow's: some start other programs, and some have no signature.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_AVIF = rb"....ftyp(avi[fs]|m[is]f1.{4,20}avi[fs])"
_HEIC = rb"....ftyp(he[iv][cxms]|m[is]f1)"
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s+[\d#]"
    rb"|....jP  |" + _AVIF + b"|" + _HEIC,
    re.DOTALL,
)
_BITS_PER_SAMPLE_TAG = 258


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
    try:
        with Image.open(io.BytesIO(data), formats=_formats()) as image:
            check_size(*image.size)
            if reduction > 1:
                image.draft(None, (image.width // reduction, image.height // reduction))
            return pixels_of(image)
    except UnreadableImage:
        raise
    except UnidentifiedImageError:
        raise UnreadableImage(_describe(data)) from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"beyond the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # a damaged file can make Pillow's parsers raise nearly anything
        raise UnreadableImage(f"damaged or truncated ({error})") from error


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


def pixels_of(image: Image.Image) -> tuple[np.ndarray, int]:
    """A Pillow image of any mode as H x W x 3 bytes, and its EXIF orientation."""
    image.load()  # first, because Pillow turns TIFFs upright as it loads them
    orientation: Any = None
    with contextlib.suppress(Exception):  # damaged EXIF does not spoil the picture
        orientation = image.getexif().get(ORIENTATION_TAG)
    if image.mode.startswith("I") or image.mode == "F":
        image = _deep_grey_to_bytes(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")
        )
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return pixels, int(orientation) if orientation in range(1, 9) else 1


def _deep_grey_to_bytes(image: Image.Image) -> Image.Image:
    """Scales what Pillow's `convert` would clip at 255."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if image.mode == "F":
        ranges, slack = [1, 255, 65535], 0.25  # resampling overshoots a little
    else:
        twelve_bit = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE_TAG) == (12,)
        is_32_bit = image.mode == "I" and image.format != "PPM"  # which says nothing of its range
        ranges, slack = [255, 65535] if is_32_bit else [4095 if twelve_bit else 65535], 0
    white = next((n for n in ranges if low >= -slack * n and high <= n + slack * n), None)
    scaled = (values / white).clip(0, 1) if white else (values - low) / (high - low or 1)
    grey = Image.fromarray(np.rint(scaled * 255).astype(np.uint8))
    if isinstance(key := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray((values != key).astype(np.uint8) * 255))
    return grey
