"""Finds libdeflate, with which the C extension reads zip archives. Otherwise Python reads them."""

import ctypes
import functools
import sys
from pathlib import Path

_FUNCTIONS = ("alloc_decompressor", "deflate_decompress", "free_decompressor")


@functools.cache
def addresses() -> tuple[int | None, ...]:
    """Returns the addresses of libdeflate's `_FUNCTIONS`, or nothing if it is not installed."""
    beside_python = map(str, Path(sys.prefix, "lib").glob("libdeflate.*[0-9b]"))
    try:
        library = ctypes.CDLL(min(beside_python, default="libdeflate.so.0"))
        functions = [getattr(library, f"libdeflate_{name}") for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value for function in functions)
