"""The fast path: threads decode straight into reused batch buffers.

The native pass releases the GIL for many images at a time. Worker processes would pay more in page
faults, for fresh shared memory, than they gain.
"""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from classifiers.data.batch import Batch
from classifiers.data.images.budget import within_budget
from classifiers.data.native import native_pass
from classifiers.data.sampler import Step
from classifiers.data.sources import ImageSource
from classifiers.data.transforms import Transform
from classifiers.data.unreadable import load_or_replace
from classifiers.device import BufferPool
from classifiers.sizes import Size, shape_of

T = TypeVar("T")
# A batch in the making: a call that loads every nth slot, the slot count, and one that finishes.
BatchPlan = tuple[Callable[[range], None], int, Callable[[], T]]
_MAX_SLOTS_PER_CALL = 64  # so that a dropped loader soon stops
_WAITING_BYTES = 500_000_000  # of results that `map_in_threads` has made and not yet given


def one_by_one(load: Callable[[int], None]) -> Callable[[range], None]:
    def load_all(slots: range) -> None:
        for slot in slots:
            load(slot)

    return load_all


def prefetch(plans: Iterable[BatchPlan[T]], workers: int) -> Iterator[T]:
    """Makes the batches in order, with the next two under way. With no workers, each on demand."""
    if not workers:
        for load, size, finish in plans:
            load(range(size))
            yield finish()
        return

    def run(load: Callable[[range], None], slots: range) -> None:
        calls = -(-len(slots) // _MAX_SLOTS_PER_CALL)
        for first in range(calls):
            if not dropped:
                load(slots[first::calls])

    def complete() -> T:
        tasks, finish = pending.popleft()
        for task in tasks:
            task.result()
        return finish()

    pending: deque[tuple[list, Callable[[], T]]] = deque()
    pool, dropped = ThreadPoolExecutor(workers, "loader"), False
    try:
        for load, size, finish in plans:
            count = min(workers, size)
            tasks = [pool.submit(run, load, range(first, size, count)) for first in range(count)]
            pending.append((tasks, finish))
            if len(pending) > 2:
                yield complete()
        while pending:
            yield complete()
    finally:
        dropped = True
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_threads(function: Callable[[int], T], count: int, workers: int) -> Iterator[T]:
    """`map(function, range(count))`, within the decoding budget and holding few results at a time.

    Large results make the batches smaller. One that finds no room all the same is made again in its
    turn, since a worker that waited for room could hold up the result that is due.
    """
    lock, waiting, size = threading.Lock(), 0, 16 * max(workers, 1)
    results: dict[int, T] = {}

    def load(start: int, slot: int) -> None:
        nonlocal waiting
        if waiting < _WAITING_BYTES:
            result = within_budget(function, start + slot)
            with lock:
                if waiting < _WAITING_BYTES:
                    results[start + slot] = result
                    waiting += _bytes_in(result)

    def plans() -> Iterator[BatchPlan[range]]:
        stop = 0
        while stop < count:
            start, stop = stop, min(stop + size, count)
            yield (
                one_by_one(functools.partial(load, start)),
                stop - start,
                functools.partial(range, start, stop),
            )

    for indices in prefetch(plans(), workers):
        largest = 1
        for index in indices:
            is_ready = index in results
            result = results.pop(index) if is_ready else within_budget(function, index)
            largest = max(largest, taken := _bytes_in(result))
            yield result
            del result
            with lock:
                waiting -= taken if is_ready else 0
        size = max(min(16 * workers, _WAITING_BYTES // (4 * largest)), 1)


def _bytes_in(result: object) -> int:
    return sum(map(sys.getsizeof, result if isinstance(result, tuple) else [result]))


class Slots:
    """Which sample ended up in each slot of a step's batch."""

    def __init__(self, source: ImageSource, step: Step, replace: bool) -> None:
        self.source, self.step, self.pool = source, step, len(source) if replace else 0
        self.indices: list[int | None] = list(step.indices)
        self.failures: dict[int, str] = {}

    def fill(self, slot: int, load: Callable[[int], object]) -> None:
        index, seed = self.step.indices[slot], self.step.seeds[slot]
        bounded = functools.partial(within_budget, load)
        loaded = load_or_replace(bounded, index, seed, self.pool, self.failures)
        self.indices[slot] = loaded[0] if loaded else None

    def batch(self, images: torch.Tensor) -> Batch:
        indices, seeds = self.step.indices, self.step.seeds
        if self.failures:
            indices = [index for index in self.indices if index is not None]
        if len(indices) < len(seeds):
            kept = [slot for slot, index in enumerate(self.indices) if index is not None]
            images, seeds = images[kept], [seeds[slot] for slot in kept]
        labels = torch.from_numpy(self.source.labels[indices].astype(np.int64))
        failures = dict(sorted(self.failures.items()))
        return Batch((images, labels), indices, seeds, failures, self.source)


def plan_on_host(
    slots: Slots, transform: Transform, size: Size, buffers: BufferPool
) -> BatchPlan[Batch]:
    """Every stage on the host."""
    images = buffers.take((len(slots.indices), 3, *shape_of(size)))
    pixels, seeds, open_image = images.numpy(), slots.step.seeds, slots.source.open
    fill_natively = native_pass(slots.source, transform, slots.step, pixels)

    def fill(slot: int) -> None:
        slots.fill(slot, lambda index: transform.draw(open_image(index), seeds[slot], pixels[slot]))

    def load(part: range) -> None:
        for slot in fill_natively(part):
            fill(slot)

    return load, len(pixels), lambda: slots.batch(images)
