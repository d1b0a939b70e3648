"""Other libraries' pipelines as `dataloader.train`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from classifiers.errors import require


class PipelineLoader:
    """Makes the PyTorch iterator of NVIDIA DALI or AMD rocAL an iterable of `(images, labels)`.

    The pipeline shards the data, and gives N x 3 x H x W images: uint8, or normalised floats.
    rocAL is untested: its outputs are handled as its source code gives them.
    """

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __len__(self) -> int:
        # rocAL's `len` counts images in older releases. `iterator_length` does in all of them.
        if hasattr(self.iterator, "iterator_length"):
            return self.iterator.iterator_length // self.iterator.batch_size
        return len(self.iterator)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        output = next(self.iterator, None)
        if output is None:  # a spent iterator that does not reset itself
            self.iterator.reset()
            output = next(self.iterator, None)
        while output is not None:
            yield _as_pair(output)
            output = next(self.iterator, None)


def _as_pair(output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(output[0], Mapping):  # DALI: a dict of outputs for each pipeline
        require(
            len(output) == 1 and len(output[0]) == 2,
            "Give each process one DALI pipeline, with two outputs: the images, then the labels.",
        )
        images, labels = output[0].values()
    else:  # rocAL: a list of image tensors, and the labels. It writes the next batch over both.
        images, labels = output
        images, labels = (images[0] if isinstance(images, list) else images).clone(), labels.clone()
    return images, labels.reshape(-1).long()
