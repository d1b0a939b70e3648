"""Joins the images of concurrent requests into batches."""

import asyncio
import collections
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..images.inputs import Item
from ..model import Model
from ..results import Prediction


class _Waiting(NamedTuple):
    item: Item
    top_k: int
    result: asyncio.Future[Prediction]


class Batcher:
    """Runs a batch on each of the model's threads.

    No image waits for a batch to fill. Those that arrive while all threads are busy form the next
    batches.

    Args:
        on_batch: is told the size of each batch.
    """

    def __init__(self, model: Model, on_batch: Callable[[int], None]) -> None:
        self._model, self._on_batch = model, on_batch
        self._pool = ThreadPoolExecutor(model.num_threads)
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._workers: set[asyncio.Task[None]] = set()

    async def predict(self, items: Sequence[Item], top_k: int) -> list[Prediction]:
        loop = asyncio.get_running_loop()
        waiting = [_Waiting(item, top_k, loop.create_future()) for item in items]
        self._queue.extend(waiting)
        for _ in range(min(len(items), self._model.num_threads - len(self._workers))):
            self._workers.add(loop.create_task(self._work()))
        return await asyncio.gather(*(each.result for each in waiting))

    async def _work(self) -> None:
        try:
            while self._queue:
                await self._run(self._next_batch())
        finally:
            self._workers.discard(asyncio.current_task())

    def _next_batch(self) -> list[_Waiting]:
        size = min(self._model.batch_size, -(-len(self._queue) // self._model.num_threads))
        batch = [self._queue.popleft()]
        while len(batch) < size and self._queue[0].top_k == batch[0].top_k:
            batch.append(self._queue.popleft())
        return batch

    async def _run(self, batch: list[_Waiting]) -> None:
        self._on_batch(len(batch))
        items, loop = [each.item for each in batch], asyncio.get_running_loop()
        is_busy = len(self._workers) >= self._model.num_threads
        try:
            results = await loop.run_in_executor(
                self._pool, self._model.predict_batch, items, batch[0].top_k, is_busy
            )
        except Exception as error:  # the requests in this batch fail, and the server goes on
            for each in (each for each in batch if not each.result.done()):
                each.result.set_exception(error)
        else:
            for each, result in zip(batch, results):
                if not each.result.done():
                    each.result.set_result(result)
