"""Measures how much of the loader's time holds the GIL, which limits the cores that it can use."""

import contextlib
import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from classifiers.benchmark.loaders import Workload
from classifiers.data import build_data_loader
from classifiers.data.images import jpeg
from classifiers.data.images.render import kernel
from classifiers.data.loading.sampler import Step


def gil_share(workload: Workload, seconds: float) -> float:
    """Returns an upper bound on the fraction of the loader's CPU time that holds the GIL.

    It takes the CPU time of all threads while the loader runs, and subtracts the time inside the
    calls that are known to release the GIL. The time spent handing the GIL over therefore counts as
    holding it.
    """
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
    workload.dataset.transform = workload.transform
    loader = build_data_loader(workload.dataset, workload.batch_size, workload.workers, seed=0)

    def steps(deadline: float) -> Iterator[Step]:
        for step in loader.order.steps(1):
            yield step
            if time.process_time() > deadline:
                return

    deque(loader.load(steps(0)), maxlen=0)
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in calls:
            if owner:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        start = time.process_time()
        # Run the loader to its end, so that no work is under way when the clock is read.
        deque(loader.load(steps(start + seconds * max(workload.workers, 1))), maxlen=0)
        return 1 - sum(released) / (time.process_time() - start)
