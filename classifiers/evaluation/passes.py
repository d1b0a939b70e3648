"""One pass of a sample of a dataset through a backbone, shared among the ranks."""

import copy
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.evaluation.evaluator import inference_context
from detectron2.utils import comm

from classifiers.checkpoint import ModelCard
from classifiers.data import Batch, build_data_loader, preprocessing
from classifiers.data.loader import Loader
from classifiers.data.sampler import evaluation_steps
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.distributed import gather_all
from classifiers.errors import Stopped
from classifiers.logs import progress_bar

_BATCH = 32


class Features(NamedTuple):
    """Of the readable images, in order. The tensors are on the host."""

    indices: np.ndarray
    rows: torch.Tensor
    labels: torch.Tensor


def can_sample(split: Split) -> bool:
    return isinstance(split.loader, Loader) and not split.loader.collate_fn


def plain_loader(card: ModelCard, train: Split, test: Split | None) -> Any:
    """The training images as evaluation would give them, as far as their dataset allows."""
    dataset = copy.copy(train.dataset)
    if train.transform and not card.custom_transform:
        dataset.transform = preprocessing.eval_transform(card.preprocessing)
    elif test and hasattr(dataset, "transform") and getattr(test.dataset, "transform", None):
        dataset.transform = test.dataset.transform
    batch = getattr(test.loader, "batch_size", None) if test else None
    loader = build_data_loader(dataset, batch or _BATCH, train.num_workers, training=False)
    loader.unreadable = train.loader.unreadable  # so that each bad file is named once
    return loader


def readable_batches(loader: Any, chosen: np.ndarray, title: str) -> Generator[Batch, None, None]:
    """The `chosen` images of one of our evaluation loaders, in that order, under a progress bar."""
    steps = evaluation_steps(len(chosen), loader.batch_size)
    batches = loader.load(step._replace(indices=chosen[step.indices].tolist()) for step in steps)
    with progress_bar(batches, title, len(steps), leave=False) as bar:
        yield from (batch for batch in bar if batch.indices)


def features_of(
    model: Any,
    loader: Any,
    chosen: np.ndarray,
    precision: Precision,
    stop_signal: Callable[[], int] = lambda: 0,
) -> Features:
    """Of the `chosen` images of one of our evaluation loaders. All ranks must call it, and all get
    the result, or the first error that any of them met."""
    chosen, loader.device, parts, failure = np.sort(chosen), precision.device, [], None
    owners = np.arange(len(chosen)) // loader.batch_size % comm.get_world_size()  # of whole batches
    batches = readable_batches(loader, chosen[owners == comm.get_rank()], "features")
    with closing(batches), inference_context(model), torch.no_grad(), precision.autocast():
        try:
            for batch in batches:
                if stop_signal():
                    break
                rows = model.features(batch[0]).float().cpu()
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
    """The group of each of these images, if the dataset has groups."""
    if split.catalog is None or not len(split.catalog.groups):
        return None
    return split.catalog.groups[split.dataset.rows[indices]]


def random_sample(size: int, limit: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(size)[:limit]
