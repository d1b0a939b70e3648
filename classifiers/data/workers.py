"""The ordinary path: any torch dataset, in `DataLoader` worker processes, seeded per sample."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from classifiers.data.batch import Batch
from classifiers.data.sampler import Step
from classifiers.data.unreadable import load_or_replace
from classifiers.device import CPU
from classifiers.errors import UserError


@contextlib.contextmanager
def keep_random_state() -> Iterator[None]:
    """With no workers, the transforms share their generators with the caller."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class _Steps(Dataset):
    """Turns a `Step` into its collated samples, their indices and seeds, and the failures."""

    def __init__(self, dataset: Any, collate: Callable[[list], Any] | None, replace: bool) -> None:
        self.dataset, self.collate = dataset, collate or _collate
        self.pool = len(dataset) if replace else 0

    def __getitem__(self, step: Step) -> Any:
        failures: dict[int, str] = {}
        samples, indices, seeds = [], [], []
        with keep_random_state():
            for index, seed in zip(step.indices, step.seeds):
                CPU.seed(seed)
                if got := load_or_replace(
                    self.dataset.__getitem__, index, seed, self.pool, failures
                ):
                    indices.append(got[0])
                    samples.append(got[1])
                    seeds.append(seed)
            nothing = torch.empty(0), torch.empty(0, dtype=torch.int64)
            try:
                data = self.collate(samples) if samples else nothing
            except UserError as error:  # raised from a worker, it would gain a traceback
                data = error
        return data, (indices, seeds, failures)


def _collate(samples: list) -> Any:
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"The dataset's samples do not stack into a batch ({error}). Give it a transform that "
            "ends in tensors of one size, or give the loader a collate_fn."
        ) from error


def _unchanged(item: Any) -> Any:
    return item


def worker_batches(
    dataset: Any,
    steps: Iterable[Step],
    workers: int,
    collate: Callable[[list], Any] | None,
    replace: bool,
    pinned: bool,
) -> Iterator[tuple[Any, list[int], dict[int, str]]]:
    """Yields a `Batch`, or what was collated if that is no pair of tensors; the indices in it; and
    the failures."""
    loader = DataLoader(
        _Steps(dataset, collate, replace),
        sampler=steps,
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pinned,
        generator=torch.Generator(),  # or starting it would draw from the process-wide one
    )
    for data, (indices, seeds, failures) in loader:
        if isinstance(data, UserError):
            raise data
        if isinstance(data, list | tuple) and [torch.is_tensor(x) for x in data] == [True, True]:
            data = Batch(data, indices, seeds, failures, dataset)
        yield data, indices, failures
