"""How much of the loader's work holds the GIL, which bounds the cores that one process can use."""

import contextlib
import os
import time
import zlib
from collections.abc import Callable
from itertools import islice
from typing import Any
from unittest import mock

from classifiers.benchmark.loaders import Workload
from classifiers.data import build_data_loader
from classifiers.data.images import jpeg
from classifiers.data.images.render import kernel

_IMAGES = 2000


def gil_share(work: Workload) -> float:
    """All of one thread's time, less that inside the calls that are known to release the GIL."""
    released = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal released
            start = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                released += time.perf_counter() - start

        return call

    calls: list[tuple[Any, str]] = [
        (jpeg.library(), "decompress"),
        (kernel, "resize"),
        (zlib, "crc32"),
    ]
    calls += [(os, name) for name in ("open", "fstat", "read", "pread", "close")]
    work.dataset.transform = work.transform
    batches = iter(build_data_loader(work.dataset, work.batch_size, 0, seed=0))
    next(batches)
    with contextlib.ExitStack() as stack:
        for owner, name in calls:
            if owner:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        start = time.perf_counter()
        for _ in islice(batches, -(-_IMAGES // work.batch_size)):
            pass
        return 1 - released / (time.perf_counter() - start)
