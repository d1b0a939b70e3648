"""What the network sees, as pictures with their labels."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from classifiers.checkpoint import ModelCard
from classifiers.data.batch import Batch
from classifiers.data.loader import Loader
from classifiers.data.sampler import Step
from classifiers.data.splits import Split
from classifiers.data.unreadable import UnreadableLog
from classifiers.data.workers import keep_random_state
from classifiers.device import CPU
from classifiers.errors import require
from classifiers.modeling.batch_transforms import erase, mix
from classifiers.modeling.classification_net import Normalize
from classifiers.pages import data_uri

_BATCH = 4  # small, since mixing is chosen once a batch


class View(NamedTuple):
    """`labels` are the names of classes, each with its share of the target."""

    pixels: np.ndarray  # H x W x 3 bytes
    labels: list[tuple[str, float]]
    path: str

    def uri(self, lossless: bool) -> str:
        return data_uri(self.pixels, lossless)


def views_of(split: Split, card: ModelCard, count: int, model: Any = None) -> list[View]:
    """The first images of training, or an even sample of evaluation's.

    It leaves the random state, and a loader of ours, as they were.

    Args:
        model: for training, the model or its config, which says how to erase and mix.
    """
    normalize = Normalize(card.preprocessing.mean, card.preprocessing.std)
    erasing, *mixing = (getattr(model, key, 0) for key in ("erasing", "mixup", "cutmix"))
    views: list[View] = []
    with keep_random_state():
        for number, batch in enumerate(_batches(split.loader, count)):
            images, labels = _as_pair(batch)
            if not len(images):
                continue
            seeds = getattr(batch, "seeds", None)
            CPU.seed(seeds[0] if seeds else number)
            images = normalize(images)
            images, blend = mix(erase(images, erasing, seeds) if erasing else images, *mixing)
            targets = _targets(labels, len(card.class_names or ()))
            levels = ((images - normalize.shift) / normalize.scale).round().clamp(0, 255)
            paths = batch.paths if isinstance(batch, Batch) else [""] * len(images)
            for pixels, target, path in zip(levels, blend(targets) if blend else targets, paths):
                views.append(
                    View(pixels.byte().permute(1, 2, 0).numpy(), _named(target, card), path)
                )
            if len(views) >= count:
                break
    return views[:count]


def _batches(loader: Any, count: int) -> Iterator[Any]:
    if not isinstance(loader, Loader):
        return islice(loader, count)
    own: Any = copy.copy(loader)
    own.device, own.num_workers, own.batch_size = CPU, 0, _BATCH
    own.unreadable = UnreadableLog(loader.dataset)
    own.unreadable.reasons.update(loader.unreadable.reasons)
    if own.training:
        own.seek(0)
        samples = chain.from_iterable(zip(s.indices, s.seeds) for s in own.order.steps(0))
        pairs = list(islice(samples, count + -count % _BATCH))
    else:
        size = len(loader.dataset)
        pairs = [(n, n) for n in np.linspace(0, size - 1, min(count, size), dtype=int).tolist()]
    parts = (pairs[start : start + _BATCH] for start in range(0, len(pairs), _BATCH))
    return own.load(Step(0, [n for n, _ in part], [seed for _, seed in part]) for part in parts)


def _as_pair(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    is_pair = isinstance(batch, list | tuple) and list(map(torch.is_tensor, batch)) == [True, True]
    require(
        is_pair and (not len(batch[0]) or (batch[0].dim() == 4 and batch[0].shape[1] in (1, 3))),
        "Only batches of (images, labels) can be drawn, with images of N x 3 x H x W.",
    )
    images, labels = batch[0].cpu(), batch[1].cpu()
    return images.expand(-1, 3, -1, -1) if len(images) else images, labels


def _targets(labels: torch.Tensor, classes: int) -> torch.Tensor:
    """A share for each class."""
    if labels.dim() == 2 and (labels.shape[1] > 1 or classes == 1):
        return labels.float()
    return (labels.reshape(-1, 1) == torch.arange(max(classes, int(labels.max()) + 1))).float()


def _named(target: torch.Tensor, card: ModelCard) -> list[tuple[str, float]]:
    names, shares = card.class_names or (), target.tolist()
    present = sorted(
        (n for n, share in enumerate(shares) if share > 0.005), key=lambda n: -shares[n]
    )
    return [(names[n] if n < len(names) else str(n), shares[n]) for n in present]
