"""A backbone's features, kept on disk so that each image passes through it once."""

import contextlib
import hashlib
import logging
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from classifiers.data.sources.index_cache import cache_folder
from classifiers.modeling import ClassificationNet
from classifiers.modeling.providers.generic import AUXILIARY, trial
from classifiers.sizes import shape_of

logger = logging.getLogger(__name__)
_TABLE = "CREATE TABLE IF NOT EXISTS features (pixels BLOB PRIMARY KEY, row BLOB)"


def linear_head(model: nn.Module) -> list[Any]:
    """The layers whose mean output, for the model's features, is its logits: nearly always one.
    Empty if it makes its logits in another way."""
    if not isinstance(model, ClassificationNet):
        return []
    layers = [model.model.get_submodule(n) for n in model.head_names if not AUXILIARY.search(n)]
    if not layers or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        return []
    shape, generator = shape_of(model.input_size or 224), torch.Generator().manual_seed(0)
    images = torch.randint(256, (1, 3, *shape), generator=generator, dtype=torch.uint8)
    try:
        with trial(model, training=False):
            expected, found = model((images, None)), apply_head(layers, model.features(images))
            is_same = (found - expected).abs().max() <= 1e-2 * expected.abs().max()
    except (RuntimeError, ValueError):  # of a network whose head takes something else
        return []
    return layers if is_same else []


def apply_head(layers: list[Any], features: torch.Tensor) -> torch.Tensor:
    outputs = [nn.functional.linear(features, n.weight.flatten(1), n.bias) for n in layers]
    return torch.stack(outputs).mean(0)


class Cached(nn.Module):
    """Scores as `model` does, for as long as its backbone stays the same. `head` is its
    `linear_head`.

    A file of the cache belongs to the backbone's weights, and a row to the pixels that the network
    is given. So rows outlive new names, labels and classes, but not other content or preprocessing.
    """

    def __init__(self, model: Any, head: list[Any]) -> None:
        super().__init__()
        self.model, self.head, self.computed = model, head, 0
        self._file: Path | None = cache_folder() / "features" / f"{_backbone_digest(model)}.sqlite"
        self.training = model.training  # which evaluation gives back to `model` afterwards

    def forward(self, inputs: Any) -> torch.Tensor:
        return apply_head(self.head, self.features(inputs[0]).to(self.model.device))

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """In float32, on the host."""
        kind = self.model.device.type
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        setting = repr((images.shape[1:], images.dtype, kind, precision)).encode()
        pixels = images.cpu().contiguous().view(torch.uint8).numpy()
        keys = [hashlib.sha256(setting + image.tobytes()).digest() for image in pixels]
        rows = dict(self._execute("SELECT * FROM features WHERE pixels = ?", zip(keys)))
        if new := {key: n for n, key in enumerate(keys) if key not in rows}:
            chosen = torch.stack([images[n] for n in new.values()])
            made = self.model.features(chosen).float().cpu().numpy()
            pairs = list(zip(new, (row.tobytes() for row in made)))
            self._execute("REPLACE INTO features VALUES (?, ?)", pairs)
            rows.update(pairs)
            self.computed += len(new)
        return torch.from_numpy(np.stack([np.frombuffer(rows[key], np.float32) for key in keys]))

    def _execute(self, statement: str, arguments: Iterable[tuple]) -> list[Any]:
        """In one transaction. A cache that fails only costs time."""
        try:
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.closing(sqlite3.connect(self._file, 60)) as database, database:
                    database.execute(_TABLE)
                    return [row for own in arguments for row in database.execute(statement, own)]
        except (OSError, sqlite3.Error) as error:
            logger.warning(
                f"Features are not cached in {self._file}: {error}. Delete that file, or set "
                "CLASSIFIERS_CACHE to another folder."
            )
            self._file = None
        return []


def with_cache(model: nn.Module) -> nn.Module:
    """`model` itself, if it has no linear head."""
    return Cached(model, head) if (head := linear_head(model)) else model


def _backbone_digest(model: ClassificationNet) -> str:
    """Of all that decides the features: the layers, their weights and the normalisation."""
    head = tuple(f"model.{name}." for name in model.head_names)
    layers = [
        (name, layer.extra_repr() or type(layer).__name__)  # folding changes a convolution's type
        for name, layer in model.named_modules()
        if name.startswith("model") and not f"{name}.".startswith(head)
    ]
    digest = hashlib.sha256(repr((layers, model.normalize.mean, model.normalize.std)).encode())
    for name, value in model.state_dict().items():
        if torch.is_tensor(value) and not name.startswith(head):
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]
