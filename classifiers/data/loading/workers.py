"""Loads any torch dataset in `DataLoader` worker processes, with a seed for each sample."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from classifiers.data.loading.batch import Batch
from classifiers.data.loading.sampler import Step
from classifiers.data.loading.unreadable import load_or_replace
from classifiers.device import CPU
from classifiers.utils.errors import UserError


@contextlib.contextmanager
def keep_random_state() -> Iterator[None]:
    """Restores the global random generators on exit.

    With no workers, the transforms run in the caller's process and would disturb its generators.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class _Steps(Dataset):
    """A dataset indexed by `Step`. An item is a batch, with its indices, seeds and failures."""

    def __init__(self, dataset: Any, collate: Callable[[list], Any] | None, replace: bool) -> None:
        self.dataset, self.collate = dataset, collate or _collate
        self.num_candidates = len(dataset) if replace else 0

    def __getitem__(self, step: Step) -> Any:
        failures: dict[int, str] = {}
        samples, indices, seeds = [], [], []
        with keep_random_state():
            for index, seed in zip(step.indices, step.seeds):
                CPU.seed(seed)
                if loaded := load_or_replace(
                    self.dataset.__getitem__, index, seed, self.num_candidates, failures
                ):
                    indices.append(loaded[0])
                    samples.append(loaded[1])
                    seeds.append(seed)
            empty_batch = torch.empty(0), torch.empty(0, dtype=torch.int64)
            try:
                data = self.collate(samples) if samples else empty_batch
            # Return it, because `DataLoader` would add a traceback to it.
            except UserError as error:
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
    """Loads `steps` in worker processes.

    Yields:
        For each step: the batch, the indices of its samples, and the reason for each unreadable
        sample. The batch is a `Batch` if it is a pair of tensors, and otherwise whatever `collate`
        returned.
    """
    loader = DataLoader(
        _Steps(dataset, collate, replace),
        sampler=steps,
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pinned,
        # Otherwise, starting the loader would draw from the global generator.
        generator=torch.Generator(),
    )
    for data, (indices, seeds, failures) in loader:
        if isinstance(data, UserError):
            raise data
        if isinstance(data, list | tuple) and [torch.is_tensor(x) for x in data] == [True, True]:
            data = Batch(data, indices, seeds, failures, dataset)
        yield data, indices, failures
