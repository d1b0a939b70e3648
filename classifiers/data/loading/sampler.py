"""Chooses the samples of each step, as a pure function of the seed and the step's number."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

_ORDER, _SAMPLE, _REPLACEMENT = 1, 2, 3  # keep the random streams apart
_STEPS_AT_ONCE = 16


class Step(NamedTuple):
    """One process's part of a step."""

    number: int
    indices: list[int]
    seeds: list[int]


def scramble(*keys: int | np.ndarray) -> np.ndarray:
    """Hashes integers to uniformly distributed 64-bit integers, with SplitMix64's mixer.

    NumPy's generators are not used because their output may change between versions, and a run may
    be resumed under another version.
    """
    state: Any = 0  # a Python integer, which is quicker, until a key is an array
    for key in keys:
        key = int(key) if isinstance(key, int | np.integer) else np.asarray(key, np.uint64)
        state = _wrapped((state ^ key) + 0x9E3779B97F4A7C15)
        state = _wrapped((state ^ state >> 30) * 0xBF58476D1CE4E5B9)
        state = _wrapped((state ^ state >> 27) * 0x94D049BB133111EB)
        state = state ^ state >> 31
    return np.atleast_1d(np.asarray(state, np.uint64))


def _wrapped(state: Any) -> Any:
    return state % 2**64 if isinstance(state, int) else state


def replacement(seed: int, attempt: int, size: int) -> int:
    """Returns the index of the sample that replaces an unreadable one."""
    return int(scramble(seed, _REPLACEMENT, attempt)[0]) % size


class TrainingOrder:
    """An endless stream of shuffled epochs, cut into steps. A step may span two epochs.

    Args:
        size: the number of samples in the dataset, and so in an epoch.
        total_batch_size: the number of samples in a step, over all processes.
        seed: decides the order, and the seed of each sample.
        repeats: how many times each sampled image appears, each time augmented differently. The
            length of an epoch stays the same.
        labels: if given, every class is sampled equally often, with replacement.
        views: if given, each sample has only this many seeds, which its epochs take in turn.
    """

    def __init__(
        self,
        size: int,
        total_batch_size: int,
        seed: int,
        repeats: int = 1,
        labels: np.ndarray | None = None,
        views: int | None = None,
    ) -> None:
        self.size, self.total_batch_size, self.seed = size, total_batch_size, seed
        self.repeats, self.labels, self.views = repeats, labels, views
        self._latest: tuple[int, np.ndarray] | None = None

    def steps(self, start: int, rank: int = 0, world_size: int = 1) -> Iterator[Step]:
        # Steps are computed several at a time. One at a time is slower, because loading a batch
        # evicts NumPy's code from the processor's caches.
        for first in count(start, _STEPS_AT_ONCE):
            yield from [self._step(first + n, rank, world_size) for n in range(_STEPS_AT_ONCE)]

    def _step(self, number: int, rank: int, world_size: int) -> Step:
        total, per_process = self.total_batch_size, self.total_batch_size // world_size
        positions = np.arange(number * total, (number + 1) * total)
        seeds = scramble(self.seed, _SAMPLE, positions)
        epochs, offsets = np.divmod(positions, self.size)
        indices = np.concatenate(
            [
                self._epoch(epoch)[offsets[epochs == epoch] // self.repeats]
                for epoch in range(epochs[0], epochs[-1] + 1)
            ]
        )
        # Mixup pairs neighbours, so scatter the repeats of an image over the step.
        slots = seeds.argsort() if self.repeats > 1 else np.arange(total)
        if self.views:
            seeds = scramble(self.seed, _SAMPLE, indices, epochs % self.views)
        rank_slots = slots[rank * per_process : (rank + 1) * per_process]
        return Step(number, indices[rank_slots].tolist(), seeds[rank_slots].tolist())

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != epoch:
            keys = scramble(self.seed, _ORDER, epoch, np.arange(self.size))
            if self.labels is None:
                order = keys.argsort()  # the mixer is a bijection: no ties
            else:
                bounds = np.cumsum(1 / np.bincount(self.labels)[self.labels])
                order = np.searchsorted(bounds, keys / 2.0**64 * bounds[-1]).clip(max=self.size - 1)
            self._latest = epoch, order.astype(np.int32)
        return self._latest[1]


def evaluation_steps(size: int, batch_size: int, rank: int = 0, world_size: int = 1) -> list[Step]:
    """Returns this process's steps for one pass over a dataset of `size` samples.

    The processes take whole batches in turn, so an image is in the same batch with any number of
    processes.
    """
    starts = list(enumerate(range(0, size, batch_size)))[rank::world_size]
    spans = [
        (number, list(range(start, min(start + batch_size, size)))) for number, start in starts
    ]
    return [Step(number, indices, indices) for number, indices in spans]
