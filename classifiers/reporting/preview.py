"""Renders images as the network sees them, after augmentation, together with their labels."""

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from classifiers.checkpoint import ModelCard
from classifiers.data.loading.batch import Batch
from classifiers.data.loading.loader import Loader
from classifiers.data.loading.sampler import Step
from classifiers.data.loading.unreadable import UnreadableLog
from classifiers.data.loading.workers import keep_random_state
from classifiers.data.splits import Split
from classifiers.device import CPU
from classifiers.modeling.batch_transforms import Blend, erase, mix
from classifiers.modeling.classification_net import Normalize
from classifiers.reporting.html import data_uri
from classifiers.tasks.label_groups import UNKNOWN, label_text
from classifiers.utils.errors import require

_BATCH = 4  # small, because mixup or cutmix is chosen once for each batch


class View(NamedTuple):
    """One image as the network sees it. `labels` pairs each class with its share of the target."""

    pixels: np.ndarray  # H x W x 3 bytes
    labels: list[tuple[str, float]]
    path: str

    def uri(self, lossless: bool) -> str:
        return data_uri(self.pixels, lossless)


def views_of(split: Split, card: ModelCard, count: int, model: Any = None) -> list[View]:
    """Returns the first `count` training images, or evenly spaced images of an evaluation split.

    It changes neither the random state nor the position of a built-in loader.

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
            captions = _captions(labels, blend, card)
            levels = ((images - normalize.shift) / normalize.scale).round().clamp(0, 255)
            paths = batch.paths if isinstance(batch, Batch) else [""] * len(images)
            for pixels, caption, path in zip(levels, captions, paths):
                views.append(View(pixels.byte().permute(1, 2, 0).numpy(), caption, path))
            if len(views) >= count:
                break
    return views[:count]


def _batches(loader: Any, count: int) -> Iterator[Any]:
    if not isinstance(loader, Loader):
        return islice(loader, count)
    sampling_loader: Any = copy.copy(loader)
    sampling_loader.device, sampling_loader.num_workers, sampling_loader.batch_size = CPU, 0, _BATCH
    sampling_loader.unreadable = UnreadableLog(loader.source)
    sampling_loader.unreadable.reasons.update(loader.unreadable.reasons)
    if sampling_loader.training:
        sampling_loader.seek(0)
        samples = chain.from_iterable(
            zip(s.indices, s.seeds) for s in sampling_loader.order.steps(0)
        )
        pairs = list(islice(samples, count + -count % _BATCH))
    else:
        size = len(loader.dataset)
        pairs = [(n, n) for n in np.linspace(0, size - 1, min(count, size), dtype=int).tolist()]
    parts = (pairs[start : start + _BATCH] for start in range(0, len(pairs), _BATCH))
    return sampling_loader.load(
        Step(0, [n for n, _ in part], [seed for _, seed in part]) for part in parts
    )


def _as_pair(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    is_pair = isinstance(batch, list | tuple) and list(map(torch.is_tensor, batch)) == [True, True]
    require(
        is_pair and (not len(batch[0]) or (batch[0].dim() == 4 and batch[0].shape[1] in (1, 3))),
        "Only batches of (images, labels) can be drawn, with images of N x 3 x H x W.",
    )
    images, labels = batch[0].cpu(), batch[1].cpu()
    return images.expand(-1, 3, -1, -1) if len(images) else images, labels


def _captions(
    labels: torch.Tensor, blend: Blend | None, card: ModelCard
) -> list[list[tuple[str, float]]]:
    """Returns the `labels` of a `View` for each image of a batch, which `blend` may have mixed."""
    if labels.is_floating_point() and labels.shape[1:] == (1,) and len(card.class_names or ()) > 1:
        names = [*(card.class_names or ()), "unlabelled"]  # from `PartlyLabelled`
        shares = _shares(labels.nan_to_num(len(names) - 1).long(), len(names))
    elif card.targets:  # numbers cannot be shares, so each image's labels are mixed as one text
        texts = [
            ", ".join(f"{t.name}: {label_text(t, label)}" for t, label in zip(card.targets, row))
            for row in labels.reshape(len(labels), -1).numpy()
        ]
        names = list(dict.fromkeys(texts))
        shares = _shares(torch.tensor(list(map(names.index, texts))), len(names))
    else:
        names = list(card.class_names or ())
        if (shares := _shares(labels, len(names))).isnan().any():
            names += [f"{name}: {UNKNOWN}" for name in names]
            shares = torch.cat([shares.nan_to_num(), shares.isnan()], 1)
    return [_largest_first(row.tolist(), names) for row in (blend(shares) if blend else shares)]


def _shares(labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Converts labels to a matrix with each class's share of each image."""
    if labels.dim() == 2 and (labels.shape[1] > 1 or classes == 1):
        return labels.float()
    return (labels.reshape(-1, 1) == torch.arange(max(classes, int(labels.max()) + 1))).float()


def _largest_first(shares: list[float], names: list[str]) -> list[tuple[str, float]]:
    present = sorted(
        (n for n, share in enumerate(shares) if share > 0.005), key=lambda n: -shares[n]
    )
    return [(names[n] if n < len(names) else str(n), shares[n]) for n in present]
