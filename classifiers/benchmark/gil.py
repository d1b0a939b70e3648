"""How much of the loader's work holds the GIL, which bounds the cores that one process can use."""

import contextlib
import os
import time
import zlib
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any
from unittest import mock

from classifiers.benchmark.loaders import Workload
from classifiers.data import build_data_loader
from classifiers.data.images import jpeg
from classifiers.data.images.render import kernel

_IMAGES = 4000


def gil_share(work: Workload) -> float:
    """An upper bound: the CPU time of all threads while the loader runs with its workers, less
    that inside the calls that are known to release the GIL. So handing it over counts as held."""
    released: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*arguments)
            finally:
                released.append(time.thread_time() - start)

        return call

    def self_timed(draw: Callable[..., float]) -> Callable[..., None]:
        return lambda *arguments: released.append(draw(*arguments))

    calls: list[tuple[Any, str, Callable]] = [(kernel, "draw", self_timed), (zlib, "crc32", timed)]
    calls += [(kernel, name, timed) for name in ("resize", "operate")]
    calls += [(os, name, timed) for name in ("open", "fstat", "read", "pread", "close")]
    calls.append((jpeg.library(), "decompress", timed))
    work.dataset.transform = work.transform
    loader = build_data_loader(work.dataset, work.batch_size, work.workers, seed=0)

    def load(start: int, count: int) -> None:
        """To the end, so that no work is under way when the clock is read."""
        deque(loader.load(islice(loader.order.steps(start), count)), maxlen=0)

    load(0, 1)
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in calls:
            if owner:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        start = time.process_time()
        load(1, -(-_IMAGES // work.batch_size))
        return 1 - sum(released) / (time.process_time() - start)
