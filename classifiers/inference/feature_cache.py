"""Caches a backbone's features on disk, so that each image passes through the backbone once."""

import contextlib
import hashlib
import inspect
import logging
import sqlite3
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from classifiers.data.datasets.index_cache import cache_folder
from classifiers.modeling import ClassificationNet
from classifiers.modeling.providers.generic import AUXILIARY, trial
from classifiers.utils.sizes import shape_of

logger = logging.getLogger(__name__)
_TABLES = """
    CREATE TABLE IF NOT EXISTS features (pixels BLOB PRIMARY KEY, row BLOB);
    CREATE TABLE IF NOT EXISTS probes (setting BLOB, features BLOB);
"""
_LIBRARIES = ("classifiers", "torch", "torchvision", "timm", "transformers")
_ROUNDING = 1e-4  # how much float32 features may differ, for example between thread counts


def linear_head(model: nn.Module) -> list[Any]:
    """Returns the linear layers that turn the model's features into its logits.

    There is nearly always one. If there are several, the logits are the mean of their outputs. The
    list is empty if the model computes its logits in any other way.
    """
    if not isinstance(model, ClassificationNet):
        return []
    layers = [model.model.get_submodule(n) for n in model.head_names if not AUXILIARY.search(n)]
    if not layers or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        return []
    shape, generator = shape_of(model.input_size or 224), torch.Generator().manual_seed(0)
    images = torch.randint(256, (1, 3, *shape), generator=generator, dtype=torch.uint8)
    try:
        with trial(model, training=False):
            expected, actual = model((images, None)), apply_head(layers, model.features(images))
            is_same = (actual - expected).abs().max() <= 1e-2 * expected.abs().max()
    except (RuntimeError, ValueError):  # the head's input is not the features
        return []
    return layers if is_same else []


def apply_head(layers: list[Any], features: torch.Tensor) -> torch.Tensor:
    outputs = [nn.functional.linear(features, n.weight.flatten(1), n.bias) for n in layers]
    return torch.stack(outputs).mean(0)


class Cached(nn.Module):
    """Gives the same logits as `model` from cached features, while its backbone is unchanged.

    There is one cache file for each set of backbone weights. A row is keyed by the network's input
    pixels, so it survives renaming and relabelling, but not a change of content or preprocessing.

    The same weights can give other features after a change of option or code. The key therefore
    also includes a "probe": the features that the network gives for two synthetic images.

    Args:
        head: the model's `linear_head`.
        folder: where the file goes. By default, it is in the user's cache.

    Attributes:
        computed: the number of images whose features were not in the cache.
    """

    def __init__(self, model: Any, head: list[Any], folder: Path | None = None) -> None:
        super().__init__()
        self.model, self.head, self.computed = model, head, 0
        folder = folder or cache_folder() / "features"
        self._file: Path | None = folder / f"{_backbone_digest(model)}.sqlite"
        self._probes: dict[bytes, bytes] = {}
        self.training = model.training  # evaluation restores this mode on `model` afterwards

    def forward(self, inputs: Any) -> torch.Tensor:
        return apply_head(self.head, self.features(inputs[0]).to(self.model.device))

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Returns float32 features on the CPU, computing only those that are not cached."""
        pixels = images.cpu().contiguous().view(torch.uint8).numpy()
        keys = self.keys((image.tobytes() for image in pixels), images)
        rows = self.lookup(keys)
        if missing := {key: n for n, key in enumerate(keys) if key not in rows}:
            chosen = torch.stack([images[n] for n in missing.values()])
            rows |= self.store(missing, self.model.features(chosen))
            self.computed += len(missing)
        return torch.from_numpy(np.stack([np.frombuffer(rows[key], np.float32) for key in keys]))

    def keys(self, contents: Iterable[bytes], like: torch.Tensor) -> list[bytes]:
        """Returns the cache's keys for images like `like`, each of which `contents` identify."""
        device_type = self.model.device.type
        precision = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        setting = repr((like.shape[1:], like.dtype, device_type, precision)).encode()
        if setting not in self._probes:
            self._probes[setting] = self._stored_probe(setting, _probe(self.model, like))
        prefix = hashlib.sha256(setting + self._probes[setting]).digest()
        return [hashlib.sha256(prefix + content).digest() for content in contents]

    def lookup(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Returns the float32 features of those `keys` that are cached."""
        stored = self._execute("SELECT pixels, row FROM features WHERE pixels = ?", zip(keys))
        return {key: row for key, row in stored if self._is_intact(row)}

    def store(self, keys: Iterable[bytes], features: torch.Tensor) -> dict[bytes, bytes]:
        """Caches a row of `features` for each key, and returns them as `lookup` would."""
        rows = dict(zip(keys, (row.tobytes() for row in features.float().cpu().numpy())))
        self._execute("REPLACE INTO features VALUES (?, ?)", rows.items())
        return rows

    def _stored_probe(self, setting: bytes, probe: np.ndarray) -> bytes:
        """Returns a stored probe that equals this one up to rounding, or else stores this one."""
        for (row,) in self._execute("SELECT features FROM probes WHERE setting = ?", [(setting,)]):
            if isinstance(row, bytes) and len(row) == probe.nbytes:
                difference = np.frombuffer(row, np.float32) - probe
                if np.abs(difference).max() <= _ROUNDING * np.abs(probe).max():
                    return row
        self._execute("INSERT INTO probes VALUES (?, ?)", [(setting, probe.tobytes())])
        return probe.tobytes()

    def _is_intact(self, row: object) -> bool:
        """A damaged row counts as absent, so it is computed again and replaced."""
        if not isinstance(row, bytes) or len(row) != 4 * self.head[0].weight[0].numel():
            return False
        return bool(np.isfinite(np.frombuffer(row, np.float32)).all())

    def _execute(self, statement: str, arguments: Iterable[tuple]) -> list[Any]:
        """Runs a statement for all `arguments` in one transaction. A failure disables the cache."""
        try:
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.closing(sqlite3.connect(self._file, 60)) as database, database:
                    database.executescript(_TABLES)
                    return [
                        row for values in arguments for row in database.execute(statement, values)
                    ]
        except (OSError, sqlite3.Error) as error:
            logger.warning(
                f"Features are not cached in {self._file}: {error}. Delete that file, or set "
                "CLASSIFIERS_CACHE to another folder."
            )
            self._file = None
        return []


def with_cache(model: nn.Module, folder: Path | None = None) -> nn.Module:
    """Wraps a model in `Cached`. A model without a linear head is returned as it is."""
    return Cached(model, head, folder) if (head := linear_head(model)) else model


def _probe(model: ClassificationNet, like: torch.Tensor) -> np.ndarray:
    """Returns the float32 features of two images like `like`: noise, and coloured blocks."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(1, *like.shape[1:], generator=generator)
    colours = torch.rand(1, like.shape[1], 6, 6, generator=generator)
    blocks = nn.functional.interpolate((2 * colours - 0.5).clamp(0, 1), like.shape[2:])
    images = torch.cat([noise, blocks]) * (1 if like.is_floating_point() else 255)
    with trial(model, training=False), torch.autocast(model.device.type, enabled=False):
        return model.features(images.to(like.dtype)).float().cpu().numpy().ravel()


def _code_of(layer: nn.Module) -> object:
    """Identifies a layer's behaviour, for the cache key.

    A library's layer is identified by the library's version, and a user's layer by its source and
    settings. Integer settings are left out, because the number of classes is among them.
    """
    package = type(layer).__module__.partition(".")[0]
    if package in _LIBRARIES:
        return sys.modules["torch" if package == "classifiers" else package].__version__
    try:
        source = inspect.getsource(type(layer).forward)
    except (OSError, TypeError):  # no source, as at a prompt; the probe still detects changes
        source = None
    settings = {k: v for k, v in vars(layer).items() if isinstance(v, bool | float | str)}
    return source, sorted(item for item in settings.items() if item[0] != "training")


def _backbone_digest(model: ClassificationNet) -> str:
    """Hashes the backbone's layers, their code, their weights and the input normalisation."""
    head = tuple(f"model.{name}." for name in model.head_names)
    layers = [
        (name, layer.extra_repr() or type(layer).__name__)  # folding changes a convolution's type
        for name, layer in model.named_modules()
        if name.startswith("model") and not f"{name}.".startswith(head)
    ]
    code = list(dict.fromkeys(repr(_code_of(layer)) for layer in model.model.modules()))
    scale = model.normalize.mean, model.normalize.std
    digest = hashlib.sha256(repr((layers, code, scale)).encode())
    for name, value in model.state_dict().items():
        if torch.is_tensor(value) and not name.startswith(head):
            digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]
