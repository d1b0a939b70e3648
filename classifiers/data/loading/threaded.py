"""The loader's fast path, in which threads decode images straight into reused batch buffers.

Threads are enough because the C extension releases the GIL for many images at a time. Worker
processes would lose more to page faults in fresh shared memory than they would gain.

A "slot" is the position of one image in a batch.
"""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from classifiers.data.datasets.image_source import ImageSource
from classifiers.data.images.budget import within_budget
from classifiers.data.loading.batch import Batch
from classifiers.data.loading.native import native_pass
from classifiers.data.loading.sampler import Step
from classifiers.data.loading.unreadable import load_or_replace
from classifiers.data.transforms.geometry import Transform
from classifiers.device import BufferPool
from classifiers.utils.sizes import Size, shape_of

T = TypeVar("T")
# How to make one batch: a function that loads a range of slots, the number of slots, and a function
# that returns the batch once all the slots are loaded.
BatchPlan = tuple[Callable[[range], None], int, Callable[[], T]]
_MAX_SLOTS_PER_CALL = 64  # so that the threads stop soon when a loader is abandoned
_WAITING_BYTES = 500_000_000  # limits the results that `map_in_threads` holds ready


def one_by_one(load: Callable[[int], None]) -> Callable[[range], None]:
    """Turns a function that loads one slot into a function that loads a range of slots."""

    def load_all(slots: range) -> None:
        for slot in slots:
            load(slot)

    return load_all


def prefetch(plans: Iterable[BatchPlan[T]], workers: int) -> Iterator[T]:
    """Yields the batches in order, while `workers` threads prepare the next two.

    With no workers, each batch is made only when it is asked for.
    """
    if not workers:
        for load, size, finish in plans:
            load(range(size))
            yield finish()
        return

    def run(load: Callable[[range], None], slots: range) -> None:
        calls = -(-len(slots) // _MAX_SLOTS_PER_CALL)
        for first in range(calls):
            if not abandoned:
                load(slots[first::calls])

    def complete() -> T:
        tasks, finish = pending.popleft()
        for task in tasks:
            task.result()
        return finish()

    pending: deque[tuple[list, Callable[[], T]]] = deque()
    pool, abandoned = ThreadPoolExecutor(workers, "loader"), False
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
        abandoned = True
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_threads(function: Callable[[int], T], count: int, workers: int) -> Iterator[T]:
    """Computes `map(function, range(count))` in threads, within the decoder's memory budget.

    Only a few results are held at a time: the larger they are, the fewer are computed ahead. If a
    result still does not fit, it is dropped and computed again when its turn comes. A worker must
    not wait for memory instead, because that could block the result that is due next.
    """
    lock, waiting_bytes, size = threading.Lock(), 0, 16 * max(workers, 1)
    results: dict[int, T] = {}

    def load(start: int, slot: int) -> None:
        nonlocal waiting_bytes
        if waiting_bytes < _WAITING_BYTES:
            result = within_budget(function, start + slot)
            with lock:
                if waiting_bytes < _WAITING_BYTES:
                    results[start + slot] = result
                    waiting_bytes += _bytes_in(result)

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
            largest = max(largest, result_bytes := _bytes_in(result))
            yield result
            del result
            with lock:
                waiting_bytes -= result_bytes if is_ready else 0
        size = max(min(16 * workers, _WAITING_BYTES // (4 * largest)), 1)


def _bytes_in(result: object) -> int:
    return sum(map(sys.getsizeof, result if isinstance(result, tuple) else [result]))


class Slots:
    """Records which sample ended up in each slot of a batch, and which were unreadable."""

    def __init__(self, source: ImageSource, step: Step, replace: bool) -> None:
        self.source, self.step = source, step
        self.num_candidates = len(source) if replace else 0
        self.indices: list[int | None] = list(step.indices)
        self.failures: dict[int, str] = {}

    def fill(self, slot: int, load: Callable[[int], object]) -> None:
        """Calls `load` with the index of the slot's sample, or of a replacement if that fails."""
        index, seed = self.step.indices[slot], self.step.seeds[slot]
        bounded = functools.partial(within_budget, load)
        loaded = load_or_replace(bounded, index, seed, self.num_candidates, self.failures)
        self.indices[slot] = loaded[0] if loaded else None

    def batch(self, images: torch.Tensor) -> Batch:
        """Builds the batch from the loaded `images`, leaving out the slots that stayed empty."""
        indices, seeds = self.step.indices, self.step.seeds
        if self.failures:
            indices = [index for index in self.indices if index is not None]
        if len(indices) < len(seeds):
            kept = [slot for slot, index in enumerate(self.indices) if index is not None]
            images, seeds = images[kept], [seeds[slot] for slot in kept]
        labels = self.source.label_tensor(indices)
        failures = dict(sorted(self.failures.items()))
        return Batch((images, labels), indices, seeds, failures, self.source)


def plan_on_host(
    slots: Slots, transform: Transform, size: Size, buffers: BufferPool
) -> BatchPlan[Batch]:
    """Plans a batch that is decoded, cropped, resized and augmented on the CPU."""
    images = buffers.take((len(slots.indices), 3, *shape_of(size)))
    pixels, seeds, open_image = images.numpy(), slots.step.seeds, slots.source.open
    fill_natively = native_pass(slots.source, transform, slots.step, pixels)

    def fill(slot: int) -> None:
        slots.fill(slot, lambda index: transform.draw(open_image(index), seeds[slot], pixels[slot]))

    def load(part: range) -> None:
        for slot in fill_natively(part):
            fill(slot)

    return load, len(pixels), lambda: slots.batch(images)
