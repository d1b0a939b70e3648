"""Counts the CPU cores that this process may use, and controls its use of huge pages."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from classifiers.runtime.cores import usable_cores

MAX_DEFAULT_WORKERS = 16
_PR_SET_THP_DISABLE = 41


@contextlib.contextmanager
def without_huge_pages() -> Iterator[None]:
    """Turns off transparent huge pages, as in a program that has not asked for them.

    Benchmarks use this so that other libraries run as they would in their own programs.
    """
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    # Only in madvise mode does it matter whether a program asks for huge pages.
    if not (mode.exists() and "[madvise]" in mode.read_text()):
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def cores_per_process() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def default_workers() -> int:
    return min(cores_per_process(), MAX_DEFAULT_WORKERS)
