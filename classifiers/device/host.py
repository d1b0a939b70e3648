"""How much of the host's CPU this process may use."""

import contextlib
import math
import os
from pathlib import Path

MAX_DEFAULT_WORKERS = 16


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


def cores_per_process() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def default_workers() -> int:
    return min(cores_per_process(), MAX_DEFAULT_WORKERS)
