"""Hashes the content of image files, so that identical files can be recognised."""

import contextlib
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from classifiers.data.images.budget import within_budget
from classifiers.runtime.cores import usable_cores
from classifiers.utils.logs import progress_bar

_FILES_PER_TASK = 64
_MAX_THREADS = 16


def digest_of(data: bytes) -> int:
    """Returns the first 64 bits of the SHA-256 of `data`. An empty file gets 0, for "no image"."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) if data else 0


def read_digests(read: Callable[[int], bytes], indices: np.ndarray) -> np.ndarray:
    """Returns the digest of `read(index)` for each index, or 0 where that raises `OSError`."""
    digests = np.zeros(len(indices), np.uint64)

    def digest_at(index: int) -> int:
        return digest_of(read(index))

    def fill(start: int) -> int:
        part = indices[start : start + _FILES_PER_TASK].tolist()
        for position, index in enumerate(part, start):
            with contextlib.suppress(OSError):  # the loader names an unreadable file
                digests[position] = within_budget(digest_at, index)
        return len(part)

    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS), "digests")
    progress = progress_bar(None, "hashing", len(indices), leave=False, delay=2, unit=" images")
    try:
        for count in pool.map(fill, range(0, len(indices), _FILES_PER_TASK)):
            progress.update(count)
    finally:
        progress.close()
        pool.shutdown(cancel_futures=True)
    return digests
