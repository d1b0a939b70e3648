"""Makes the C library reuse large blocks of memory while a network runs on the CPU."""

import contextlib
import ctypes
import os
import platform
import threading
from collections.abc import Iterator

from classifiers.device.runtime import CPU, Device

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_KEEP = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# The values at which glibc's own adjustment ends, in a program that frees large blocks.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
_in_use = threading.Lock()


@contextlib.contextmanager
def reusing_memory(device: Device) -> Iterator[None]:
    """Keeps freed memory in the process until the block ends.

    glibc returns each large tensor to the kernel, which must clear it again for the next step.
    Nothing changes if the user has tuned the allocator with a `MALLOC_` variable.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    is_suited = device == CPU and platform.libc_ver()[0] == "glibc" and not is_tuned
    if not (is_suited and _in_use.acquire(blocking=False)):  # an outer block may hold it
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting in _KEEP.items():
            libc.mallopt(*setting)
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
        _in_use.release()
