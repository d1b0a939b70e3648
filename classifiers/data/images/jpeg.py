"""Decodes a region of a JPEG at reduced scale with libjpeg-turbo 3."""

import ctypes
import ctypes.util
import functools
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.runtime.images.jpeg_header import Header
from classifiers.utils.errors import UnreadableImage

# Values from turbojpeg.h.
_INIT_DECOMPRESS, _PARAM_STOP_ON_WARNING, _PARAM_SUBSAMPLING, _RGB = 1, 0, 4, 0
_PARAM_WIDTH, _PARAM_HEIGHT = 5, 6
_MCU_WIDTHS = (8, 16, 16, 8, 8, 32, 8, 32, 16)
_SCRATCH_BYTES = 32 << 20
_threads = threading.local()


class JpegError(Exception):
    """libjpeg-turbo cannot decode this image, so the caller should try Pillow."""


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
