"""Lets a loader with many workers limit the memory that they use for large images."""

import threading
from collections.abc import Callable

ALLOWANCE = 128_000_000  # the bytes that each worker may use without claiming them
# The most memory that one pixel takes, summed over its copies: decoded as RGB, turned upright, held
# by Pillow, and encoded again.
BYTES_PER_PIXEL = 13


class _Worker(threading.local):
    wait_for: Callable[[int], None] | None = None  # waits until so many bytes are free


worker = _Worker()


def claim(size: int) -> None:
    """Waits until this thread may use `size` bytes in total, if its loader has set a limit."""
    if size > ALLOWANCE and worker.wait_for:
        worker.wait_for(size)
