"""Counts the CPU cores that this process may use."""

import contextlib
import math
import os
from pathlib import Path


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
