"""How much of the host's CPU this process may use."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_DEFAULT_WORKERS = 16
_PR_SET_THP_DISABLE = 41


def usable_cores() -> int:
    """The cores left by the affinity mask (taskset, SLURM) and the cgroup quota (containers)."""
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
    """As in a program that has not asked for them. For a benchmark's peers."""
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not (mode.exists() and "[madvise]" in mode.read_text()):  # then asking changes nothing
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
