"""Extracts a backbone's features for a sample of a dataset, dividing the work among the ranks."""

import copy
import itertools
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.evaluation.evaluator import inference_context
from detectron2.utils import comm

from classifiers.checkpoint import ModelCard
from classifiers.data import build_data_loader, preprocessing
from classifiers.data.datasets.digests import content_digests
from classifiers.data.datasets.identical_files import has_copy, join_copies
from classifiers.data.loading.loader import Loader
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.allocator import reusing_memory
from classifiers.device.distributed import gather_all
from classifiers.inference.loop import readable_batches, run_batches
from classifiers.utils.errors import Stopped

_BATCH = 32


class Features(NamedTuple):
    """The features and labels of the readable images, in order. The tensors are on the CPU."""

    indices: np.ndarray
    rows: torch.Tensor
    labels: torch.Tensor


def can_sample(split: Split) -> bool:
    """Whether chosen images can be loaded from the split, which a custom loader does not allow."""
    return isinstance(split.loader, Loader) and not split.loader.collate_fn


def plain_loader(card: ModelCard, train: Split, test: Split | None) -> Any:
    """Returns a loader of the training images, with evaluation's preprocessing if possible."""
    dataset = copy.copy(train.dataset)
    if train.transform and not card.custom_transform:
        dataset.transform = preprocessing.eval_transform(card.preprocessing)
    elif test and hasattr(dataset, "transform") and getattr(test.dataset, "transform", None):
        dataset.transform = test.dataset.transform
    batch = getattr(test.loader, "batch_size", None) if test else None
    loader = build_data_loader(dataset, batch or _BATCH, train.num_workers, training=False)
    loader.unreadable = train.loader.unreadable  # so that each bad file is named once
    return loader


def view_loader(train: Split, transform: Any) -> Any:
    """Returns a loader of the training images with this transform. Random crops repeat."""
    dataset = copy.copy(train.dataset)
    dataset.transform = transform
    loader = build_data_loader(dataset, 16, train.num_workers, training=False)
    loader.unreadable = train.loader.unreadable  # so that each bad file is named once
    return loader


def features_of(
    model: Any,
    loader: Any,
    chosen: np.ndarray,
    precision: Precision,
    stop_signal: Callable[[], int] = lambda: 0,
) -> Features:
    """Extracts the features of the `chosen` images from a built-in evaluation loader.

    All ranks must call it. All get the result, or else the first error that any of them met.
    """

    def forward(batch: Any) -> torch.Tensor:
        return model.features(batch[0]).float().cpu()

    chosen, loader.device, parts, failure = np.sort(chosen), precision.device, [], None
    owners = np.arange(len(chosen)) // loader.batch_size % comm.get_world_size()  # by whole batches
    batches = readable_batches(loader, chosen[owners == comm.get_rank()], "features")
    until_stopped = itertools.takewhile(lambda _: not stop_signal(), batches)
    with closing(batches), inference_context(model), reusing_memory(precision.device):
        try:
            for batch, rows in run_batches(forward, until_stopped, precision):
                parts.append((batch.indices, rows, batch[1].cpu()))
        except Exception as error:
            failure = error
    ranks = gather_all((parts, stop_signal(), failure and str(failure)))
    if signal := max(signal for _, signal, _ in ranks):
        raise Stopped(signal)
    for message in (message for _, _, message in ranks if message is not None):
        raise failure or RuntimeError(message)
    parts = sorted((part for rank, _, _ in ranks for part in rank), key=lambda part: part[0][0])
    if not parts:
        return Features(np.empty(0, int), torch.empty(0, 0), torch.empty(0))
    indices, features, labels = zip(*parts)
    return Features(np.concatenate(indices), torch.cat(features), torch.cat(labels))


def groups_at(split: Split, indices: np.ndarray) -> np.ndarray | None:
    """Returns a group number for each of these images, or None if no images belong together.

    Images share a number if they have the same group, or if their files are identical.
    """
    groups = None
    if split.catalog is not None:
        if len(split.catalog.groups):
            groups = split.catalog.groups[split.dataset.rows[indices]]
        if split.dataset.partition.keep_copies:
            return groups
    digests = content_digests(split.dataset)
    if digests is None or not has_copy(digests[indices]).any():
        return groups
    keys = np.arange(len(indices), dtype=np.uint64) if groups is None else groups
    return join_copies(keys, digests[indices])


def random_sample(size: int, limit: int) -> np.ndarray:
    """Returns up to `limit` random indices below `size`. They are the same on every call."""
    return np.random.default_rng(0).permutation(size)[:limit]
