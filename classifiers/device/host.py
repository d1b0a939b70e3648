"""Counts the CPU cores that this process may use, and controls its use of huge pages."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_DEFAULT_WORKERS = 16
_PR_SET_THP_DISABLE = 41


def usable_cores() -> int:
    """Counts the cores allowed by the affinity mask (taskset, SLURM) and by the cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores or 1, math.ceil(quota / period))
    return cores or 1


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
