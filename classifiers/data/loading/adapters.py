"""Adapts the pipelines of NVIDIA DALI and AMD rocAL for use as `dataloader.train`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from classifiers.utils.errors import require


class PipelineLoader:
    """Wraps the PyTorch iterator of DALI or rocAL as an iterable of `(images, labels)`.

    The pipeline itself must divide the data among the processes. It must give N x 3 x H x W images,
    either as uint8 or as normalised floats. rocAL is untested: its outputs are handled as its
    source code describes them.

    An image's label is a class number, or a row with a value from 0 to 1 for each class. Numbers to
    predict, several outputs and unknown labels need an `ImageDataset`, which knows their columns.

    Args:
        iterator: the library's iterator, such as a `DALIGenericIterator`.

    Raises:
        UserError: during iteration, if there are several DALI pipelines, if the pipeline does not
            have exactly two outputs, or if its labels are of another kind.
    """

    def __init__(self, iterator: Any) -> None:
        self.iterator = iterator

    def __len__(self) -> int:
        # In older releases of rocAL, `len` counts images rather than batches. `iterator_length`
        # counts images in every release, so it is the reliable one.
        if hasattr(self.iterator, "iterator_length"):
            return self.iterator.iterator_length // self.iterator.batch_size
        return len(self.iterator)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        output = next(self.iterator, None)
        if output is None:  # the iterator is exhausted, and does not reset itself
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
    else:  # rocAL gives a list of image tensors, and the labels. It reuses their memory.
        images, labels = output
        images, labels = (images[0] if isinstance(images, list) else images).clone(), labels.clone()
    return images, _class_labels(labels.reshape(len(images), -1))


def _class_labels(rows: torch.Tensor) -> torch.Tensor:
    """Returns a class number or a row for each image. It refuses values that it would change."""
    has_one_label = rows.shape[1] == 1
    if rows.is_floating_point():  # the check waits for the device, if the labels are there
        is_valid = (rows % 1 == 0) if has_one_label else (rows <= 1)
        require(
            (is_valid & (rows >= 0)).all(),
            "The pipeline's labels must be class numbers, or rows with a value from 0 to 1 for "
            "each class. For numbers to predict, several outputs or unknown labels, use the "
            "built-in loader, with dataloader.pipeline=gpu to decode on the device.",
        )
    return rows[:, 0].long() if has_one_label else rows.float()
