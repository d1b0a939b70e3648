"""The fast path: threads decode straight into reused batch buffers.

Decoding and resizing release the GIL. Worker processes would pay more in page faults, for fresh
shared memory, than they gain.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from classifiers.data.batch import Batch
from classifiers.data.sampler import Step
from classifiers.data.sources import ImageSource
from classifiers.data.transforms import Transform
from classifiers.data.unreadable import load_or_replace
from classifiers.device import BufferPool

T = TypeVar("T")
# One batch in the making: a call that loads each slot, the slot count, and a call that finishes.
BatchPlan = tuple[Callable[[int], None], int, Callable[[], T]]
_MAX_SLOTS_PER_TASK = 32


def prefetch(plans: Iterable[BatchPlan[T]], workers: int) -> Iterator[T]:
    """Makes the batches in order, with the next two under way. With no workers, each on demand."""

    def run(load: Callable[[int], None], slots: range) -> None:
        for slot in slots:
            load(slot)

    if not workers:
        for load, size, finish in plans:
            run(load, range(size))
            yield finish()
        return

    def complete() -> T:
        tasks, finish = pending.popleft()
        for task in tasks:
            task.result()
        return finish()

    pending: deque[tuple[list, Callable[[], T]]] = deque()
    pool = ThreadPoolExecutor(workers, "loader")
    try:
        for load, size, finish in plans:
            count = max(min(workers, size), -(-size // _MAX_SLOTS_PER_TASK))
            tasks = [pool.submit(run, load, range(first, size, count)) for first in range(count)]
            pending.append((tasks, finish))
            if len(pending) > 2:
                yield complete()
        while pending:
            yield complete()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_threads(function: Callable[[int], T], count: int, workers: int) -> Iterator[T]:
    """`map(function, range(count))`, holding only a few results for each worker at a time."""

    def plan(indices: range) -> BatchPlan[list[T]]:
        results: list[Any] = [None] * len(indices)

        def load(slot: int) -> None:
            results[slot] = function(indices[slot])

        return load, len(indices), lambda: results

    size = 16 * max(workers, 1)
    plans = (plan(range(start, min(start + size, count))) for start in range(0, count, size))
    for results in prefetch(plans, workers):
        yield from results


class Slots:
    """Which sample ended up in each slot of a step's batch."""

    def __init__(self, source: ImageSource, step: Step, replace: bool) -> None:
        self.source, self.step, self.pool = source, step, len(source) if replace else 0
        self.indices: list[int | None] = [None] * len(step.indices)
        self.failures: dict[int, str] = {}

    def fill(self, slot: int, load: Callable[[int], object]) -> None:
        index, seed = self.step.indices[slot], self.step.seeds[slot]
        loaded = load_or_replace(load, index, seed, self.pool, self.failures)
        self.indices[slot] = loaded[0] if loaded else None

    def batch(self, images: torch.Tensor) -> Batch:
        indices, seeds = [i for i in self.indices if i is not None], self.step.seeds
        if len(indices) < len(images):
            kept = [slot for slot, index in enumerate(self.indices) if index is not None]
            images, seeds = images[kept], [seeds[slot] for slot in kept]
        labels = torch.from_numpy(self.source.labels[indices].astype(np.int64))
        failures = dict(sorted(self.failures.items()))
        return Batch((images, labels), indices, seeds, failures, self.source)


def plan_on_host(
    slots: Slots, transform: Transform, size: int, buffers: BufferPool
) -> BatchPlan[Batch]:
    """Every stage on the host."""
    images = buffers.take((len(slots.indices), 3, size, size))
    pixels, seeds, open_image = images.numpy(), slots.step.seeds, slots.source.open

    def load(slot: int) -> None:
        slots.fill(slot, lambda index: transform.draw(open_image(index), seeds[slot], pixels[slot]))

    return load, len(images), lambda: slots.batch(images)
