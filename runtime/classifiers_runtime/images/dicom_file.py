"""Parses DICOM files with pydicom, which is imported only when such a file is met.

A DICOM file describes its patient, and pydicom's errors and warnings can quote any part of a file.
So their text is never passed on.
"""

import contextlib
import functools
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..errors import UnreadableImage, install_hint
from . import memory

SIGNATURE_END = 132  # `DICM` follows a preamble of 128 bytes, which may hold anything
_PLUGINS = "`pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg`"
_FIRST_TAG = re.compile(rb"\x02\0[\0\x01]\0(UL|OB)|\x08\0[\0\x01\x05\x08\x12\x16]\0")
_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


class MissingDecoder(UnreadableImage):
    """The file may be intact, but a package that decodes it is not installed."""


def has_dicom_signature(head: bytes) -> bool:
    return head[128:SIGNATURE_END] == b"DICM"


def is_dicom(head: bytes) -> bool:
    """Also true for a file without the preamble, as older devices write."""
    return has_dicom_signature(head) or bool(_FIRST_TAG.match(head))


@functools.cache
def _pydicom() -> Any:
    try:
        import pydicom
        import pydicom.pixels  # new in version 3
    except ImportError:
        hint = install_hint("dicom", "'pydicom>=3.0.1'")
        raise MissingDecoder(f"DICOM needs {hint}") from None
    warnings.filterwarnings("ignore", module="pydicom")
    return pydicom


@contextlib.contextmanager
def parsed(file: IO[bytes], only: list[str] | None = None) -> Iterator[Any]:
    """Gives the file's pydicom dataset. With `only`, it holds just those tags and no pixels.

    Any failure, including one inside the `with` block, is raised as `UnreadableImage`.
    """
    pydicom = _pydicom()
    try:
        _check_inflated_size(file)
        dataset = pydicom.dcmread(
            file, force=True, stop_before_pixels=bool(only), specific_tags=only
        )
        if not dataset.file_meta.get("TransferSyntaxUID"):
            dataset.file_meta.TransferSyntaxUID = {
                (True, True): pydicom.uid.ImplicitVRLittleEndian,
                (False, True): pydicom.uid.ExplicitVRLittleEndian,
                (False, False): pydicom.uid.ExplicitVRBigEndian,
            }[dataset.original_encoding]
        yield dataset
    except UnreadableImage:
        raise
    except Exception:  # a damaged file can make the parsers raise nearly anything
        raise UnreadableImage("a damaged or truncated DICOM file") from None


def _check_inflated_size(file: IO[bytes]) -> None:
    """Refuses a deflated file that is too large, since pydicom would inflate it without a limit."""
    pydicom = _pydicom()
    pydicom.filereader.read_preamble(file, force=True)
    meta = pydicom.filereader.read_dataset(
        file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2
    )
    if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:
        limit = memory.ALLOWANCE
        if len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(file.read(), limit + 1)) > limit:
            raise UnreadableImage(f"it would inflate to more than the limit of {limit:,} bytes")
    file.seek(0)


def require_one_image(dataset: Any) -> None:
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise UnreadableImage(
            "a DICOM file without pixels, such as a report or a plan, or one that is cut short"
        )
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(
            f"a DICOM file of {frames:,} frames, which is a volume or a video. Save each frame "
            "that you want to classify as a file of its own"
        )


def stored_pixels(dataset: Any) -> np.ndarray:
    """Decodes the image into H x W stored values, or H x W x 3 in RGB."""
    pydicom, syntax = _pydicom(), dataset.file_meta.TransferSyntaxUID
    try:
        plugins = pydicom.pixels.get_decoder(syntax).available_plugins
    except NotImplementedError:
        raise UnreadableImage("a DICOM file in an encoding that pydicom cannot decode") from None
    if syntax.is_compressed:
        if not plugins:
            raise MissingDecoder(f"DICOM compressed as {syntax.name} needs {_PLUGINS}")
        _check_compressed_size(dataset)
    try:
        return pydicom.pixels.pixel_array(dataset, index=0)
    except RuntimeError:
        if set(plugins) != {"pillow"}:
            raise
        # Pillow lacks 12-bit JPEG, and some kinds of JPEG 2000.
        raise MissingDecoder(
            f"DICOM compressed as {syntax.name}, which is damaged or needs {_PLUGINS}"
        ) from None


def _check_compressed_size(dataset: Any) -> None:
    """Refuses a JPEG that is larger than the tags say, since the limits go by the tags."""
    frame = _pydicom().encaps.get_frame(dataset.PixelData, 0, number_of_frames=1)
    try:
        width, height = Image.open(io.BytesIO(frame), formats=("JPEG", "JPEG2000")).size
    except UnidentifiedImageError:
        return
    if width * height > dataset.Columns * dataset.Rows:
        raise UnreadableImage("a damaged DICOM file (its headers disagree on its size)")


def with_other_pixels(dataset: Any, stored: np.ndarray, keywords: tuple[str, ...]) -> bytes:
    """Returns a new file of grey whole numbers, with only these of the dataset's tags."""
    pydicom = _pydicom()
    copy = pydicom.Dataset()
    for keyword in keywords:
        if keyword in dataset:
            copy[keyword] = dataset[keyword]
    copy.SOPClassUID, copy.SOPInstanceUID = pydicom.uid.SecondaryCaptureImageStorage, "0"
    copy.set_pixel_data(
        stored, dataset.PhotometricInterpretation, dataset.BitsStored, generate_instance_uid=False
    )
    copy.save_as(stream := io.BytesIO(), enforce_file_format=True)
    return stream.getvalue()


def raw_value(file: IO[bytes], keyword: str) -> bytes:
    """Returns the text of a tag without its padding, or nothing if the file lacks the tag."""
    with parsed(file, [keyword]) as dataset:
        element = dataset.get_item(keyword)  # not converted, so pydicom neither checks nor logs it
        return (element and element.value and element.value.strip(b" \0")) or b""
