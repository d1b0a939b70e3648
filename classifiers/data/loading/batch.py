"""`Batch`, the pair of images and labels that a loader yields."""

from collections.abc import Sequence
from typing import Any

import torch

from classifiers.data.datasets.labels import path_of
from classifiers.device import Device


class Batch(tuple[torch.Tensor, torch.Tensor]):
    """A tuple of `(images, labels)` that also records which samples it holds.

    The loader never overwrites the tensors while anything refers to them.

    Attributes:
        indices: each image's index in the dataset.
        paths: each image's file.
        seeds: the seed of each image's random augmentation.
        unreadable: why a sample was left out or replaced, by its index in the dataset.
    """

    indices: list[int]
    seeds: list[int]
    unreadable: dict[int, str]
    dataset: Any

    def __new__(
        cls,
        pair: Sequence[torch.Tensor],
        indices: Sequence[int] = (),
        seeds: Sequence[int] = (),
        unreadable: dict[int, str] | None = None,
        dataset: Any = None,
    ) -> "Batch":
        batch = super().__new__(cls, pair)
        batch.indices, batch.seeds = list(indices), list(seeds)
        batch.unreadable, batch.dataset = unreadable or {}, dataset
        return batch

    @property
    def paths(self) -> list[str]:
        return [path_of(self.dataset, index) for index in self.indices]

    def to(self, device: Device) -> "Batch":
        """Returns the same batch with its tensors on `device`."""
        pair = [device.upload(tensor) for tensor in self]
        return Batch(pair, self.indices, self.seeds, self.unreadable, self.dataset)

    def part(self, start: int, stop: int) -> "Batch":
        """Returns the samples from `start` up to `stop` as a batch."""
        pair = [tensor[start:stop] for tensor in self]
        return Batch(pair, self.indices[start:stop], self.seeds[start:stop], None, self.dataset)
