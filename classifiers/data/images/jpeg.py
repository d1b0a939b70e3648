"""Reads JPEG headers, and decodes a region at reduced scale with libjpeg-turbo 3."""

import ctypes
import ctypes.util
import functools
import struct
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from classifiers.utils.errors import UnreadableImage

ORIENTATION_TAG = 0x0112
_START_OF_SCAN, _EXIF, _PROGRESSIVE = 0xDA, 0xE1, 0xC2
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
# Values from turbojpeg.h.
_INIT_DECOMPRESS, _PARAM_STOP_ON_WARNING, _PARAM_SUBSAMPLING, _RGB = 1, 0, 4, 0
_PARAM_WIDTH, _PARAM_HEIGHT = 5, 6
_MCU_WIDTHS = (8, 16, 16, 8, 8, 32, 8, 32, 16)
_SCRATCH_BYTES = 32 << 20
_threads = threading.local()


class JpegError(Exception):
    """libjpeg-turbo cannot decode this image, so the caller should try Pillow."""


class Header(NamedTuple):
    width: int
    height: int
    orientation: int
    plain: bool  # complete, and 8-bit grey or colour, so the fast decoders can take it
    uneven: int  # how much coarser the colour is along one axis than the other: 2 for 4:2:2
    buffered: int  # the bytes of coefficients that a JPEG with several scans needs at any scale


def read_header(data: bytes) -> Header | None:
    """Parses the markers up to the first scan. Returns None unless it is a well-formed JPEG."""
    if not data.startswith(b"\xff\xd8"):
        return None
    position, last, frame, orientation, progressive = 2, len(data) - 12, None, 0, False
    while position < last and data[position] == 0xFF:
        marker = data[position + 1]
        if marker == 0xFF:  # padding
            position += 1
            continue
        end = position + 2 + (data[position + 2] << 8 | data[position + 3])
        if marker in _HUFFMAN_FRAMES:
            frame = struct.unpack_from(">BHHBxB", data, position + 4)
            progressive = marker == _PROGRESSIVE
        elif marker == _EXIF and not orientation and data.startswith(b"Exif\0", position + 4):
            orientation = _exif_orientation(data[position + 10 : end])
        elif marker == _START_OF_SCAN and frame:
            bits, height, width, channels, factors = frame
            smaller, larger = sorted(divmod(factors, 16))
            # Decoding a crop may never reach the point where a file is truncated, so check here
            # that the end marker is present.
            is_complete = data.rfind(b"\xff\xd9", position) > 0
            plain = is_complete and bits == 8 and channels in (1, 3) and width > 0 and height > 0
            uneven = larger // (smaller or 1) or 1
            several_scans = progressive or data[position + 4] < channels
            buffered = 2 * channels * width * height if several_scans else 0
            return Header(width, height, orientation or 1, plain, uneven, buffered)
        position = end
    return None


def _exif_orientation(tiff: bytes) -> int:
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


class _Scale(ctypes.Structure):
    _fields_ = (("numerator", ctypes.c_int), ("denominator", ctypes.c_int))


class _Region(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in "xywh")


@functools.cache
def library() -> Any:
    """Returns libturbojpeg, or None if version 3 is not installed."""
    beside_python = sorted(Path(sys.prefix, "lib").glob("libturbojpeg.*[0-9b]"))
    for path in [*map(str, beside_python), None]:
        try:
            return _bind(path or ctypes.util.find_library("turbojpeg") or "libturbojpeg.so.0")
        except (OSError, AttributeError):
            continue
    return None


def _bind(path: str) -> Any:
    # Calls through PyDLL keep the GIL, which costs less than handing it over for a microsecond.
    turbo: Any = ctypes.PyDLL(path)
    pointer, number, data = ctypes.c_void_p, ctypes.c_int, (ctypes.c_char_p, ctypes.c_size_t)
    turbo.tj3Init.restype = pointer
    turbo.tj3Destroy.argtypes = (pointer,)
    turbo.tj3GetErrorStr.argtypes, turbo.tj3GetErrorStr.restype = (pointer,), ctypes.c_char_p
    turbo.tj3Set.argtypes = (pointer, number, number)
    turbo.tj3Get.argtypes = (pointer, number)
    turbo.tj3DecompressHeader.argtypes = (pointer, *data)
    turbo.tj3SetScalingFactor.argtypes = (pointer, _Scale)
    turbo.tj3SetCroppingRegion.argtypes = (pointer, _Region)
    turbo.decompress = ctypes.CDLL(path).tj3Decompress8
    turbo.decompress.argtypes = (pointer, *data, pointer, number, number)
    names = "Init Destroy Set Get DecompressHeader SetScalingFactor SetCroppingRegion Decompress8"
    functions = (getattr(turbo, f"tj3{name}") for name in names.split())
    turbo.addresses = tuple(ctypes.cast(function, pointer).value for function in functions)  # for C
    return turbo


def decode_region(
    data: bytes, header: Header, region: tuple[int, int, int, int], reduction: int
) -> np.ndarray:
    """Decodes a region (left, top, right, bottom) of the image shrunk by 1, 2, 4 or 8.

    The result is valid only until this thread's next call. Its buffer is reused, because fresh
    memory would cost a page fault every 4 KB.
    """
    turbo = library()
    left, top, right, bottom = region
    handle = turbo.tj3Init(_INIT_DECOMPRESS)  # a reused one keeps the last image's tables
    try:
        turbo.tj3Set(handle, _PARAM_STOP_ON_WARNING, 1)
        if (
            turbo.tj3DecompressHeader(handle, data, len(data))
            or turbo.tj3Get(handle, _PARAM_WIDTH) != header.width
            or turbo.tj3Get(handle, _PARAM_HEIGHT) != header.height
            or not 0 <= (subsampling := turbo.tj3Get(handle, _PARAM_SUBSAMPLING)) < len(_MCU_WIDTHS)
        ):
            raise JpegError
        # The region must start on the edge of an MCU, a JPEG block. Chroma is interpolated from
        # neighbouring pixels, so decode a few more on each side. Only then do the pixels equal
        # those of a full decode.
        step = _MCU_WIDTHS[subsampling] // reduction
        start = max(left - 4, 0) // step * step
        width, height = min(right + 4, -(-header.width // reduction)) - start, bottom - top
        if width <= 0 or height <= 0:  # zero would mean "all the rest", and overrun the buffer
            raise JpegError
        memory, address = _scratch(height * width * 3)
        if (
            turbo.tj3SetScalingFactor(handle, _Scale(1, reduction))
            or turbo.tj3SetCroppingRegion(handle, _Region(start, top, width, height))
            or turbo.decompress(handle, data, len(data), address, width * 3, _RGB)
        ):
            if b"remature end" in turbo.tj3GetErrorStr(handle):  # Pillow would fill in grey
                raise UnreadableImage("damaged or truncated (its data ends too soon)")
            raise JpegError
    finally:
        turbo.tj3Destroy(handle)
    return np.ndarray(
        (height, right - left, 3), np.uint8, memory, 3 * (left - start), (3 * width, 3, 1)
    )


def _scratch(size: int) -> tuple[np.ndarray, int]:
    if size <= _SCRATCH_BYTES and hasattr(_threads, "scratch"):
        return _threads.scratch
    memory = np.empty(max(size, _SCRATCH_BYTES), np.uint8)  # only touched pages take memory
    if size <= _SCRATCH_BYTES:
        _threads.scratch = memory, memory.ctypes.data
    return memory, memory.ctypes.data
