"""What a loader yields."""

from collections.abc import Sequence
from typing import Any

import torch

from classifiers.device import Device


class Batch(tuple[torch.Tensor, torch.Tensor]):
    """Unpacks as `(images, labels)`. Its tensors stay valid for as long as they are held.

    Attributes:
        indices, paths, seeds: for each image, its index in the dataset, its file and its seed.
        unreadable: the reason for each sample that was left out or replaced, by index.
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
        pair = [device.upload(tensor) for tensor in self]
        return Batch(pair, self.indices, self.seeds, self.unreadable, self.dataset)

    def part(self, start: int, stop: int) -> "Batch":
        pair = [tensor[start:stop] for tensor in self]
        return Batch(pair, self.indices[start:stop], self.seeds[start:stop], None, self.dataset)


def path_of(dataset: Any, index: int) -> str:
    """A sample's file, for datasets that tell it; otherwise its index."""
    if isinstance(dataset, torch.utils.data.Subset):
        return path_of(dataset.dataset, dataset.indices[index])
    if callable(getattr(dataset, "path", None)):
        return str(dataset.path(index))
    if hasattr(dataset, "loader") and hasattr(dataset, "samples"):  # torchvision's ImageFolder
        return str(dataset.samples[index][0])
    return str(index)
