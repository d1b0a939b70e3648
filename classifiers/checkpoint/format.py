"""Writes checkpoint and safetensors files atomically, and reads them without running code."""

import json
import os
import pickle
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from omegaconf import ListConfig

from classifiers.checkpoint.card import FORMAT_VERSION, ModelCard
from classifiers.checkpoint.ood_features import OODFeatures
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.files import Place, atomic_write

EARLIER_DATASETS = "earlier_datasets"
_WEIGHTS_KEYS = ("model", "model_state_dict", "state_dict")  # where other trainers save them
# Keys in the metadata of a safetensors file.
_CARD, _OOD_FEATURES, _DATASETS = "classifiers.card", "classifiers.known", "classifiers.datasets"
_MAX_METADATA = 99_000_000  # safetensors refuses a header of more than 100 MB


class DamagedCheckpoint(UserError):
    """A checkpoint cannot be read, or holds a value that it must not."""


class _Skipped:
    """Replaces the objects that other trainers pickle beside the weights, so none is built."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_BESIDE_WEIGHTS = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *(f"{m}.{n}" for m in ("pathlib", "pathlib._local") for n in ("PosixPath", "WindowsPath")),
)
_LIGHTNING_SETTINGS = (
    *(f"{m}.utilities.data.AttributeDict" for m in ("lightning.fabric", "lightning_fabric")),
    *(f"{m}.utilities.parsing.AttributeDict" for m in ("lightning.pytorch", "pytorch_lightning")),
)
_STAND_INS: list[Any] = [(_Skipped, name) for name in _BESIDE_WEIGHTS]
_STAND_INS += [(dict, name) for name in _LIGHTNING_SETTINGS]


def write_checkpoint(path: Place, content: Mapping[str, Any]) -> None:
    """Saves `content` in the current format. A crash leaves the earlier file whole."""
    storable = _storable({**content, "format_version": FORMAT_VERSION})
    with atomic_write(path) as file:
        writer = _Writer(file)
        try:
            torch.save(storable, writer)  # type: ignore[arg-type]
        except RuntimeError:
            if writer.error:
                raise writer.error from None
            raise


def write_weights(
    path: Place,
    weights: Mapping[str, Any],
    card: ModelCard,
    ood_features: OODFeatures | None,
    datasets: Sequence[Mapping[str, Any]] = (),
) -> None:
    """Saves a state dict as safetensors, with the other arguments in the file's metadata.

    `datasets` are the records of what the weights were trained on.
    """
    non_tensors = [name for name, value in weights.items() if not torch.is_tensor(value)]
    require(
        not non_tensors,
        f"safetensors holds only tensors, but the network's state includes {some_of(non_tensors)}. "
        "Keep the checkpoint, or export to .pt2.",
    )
    # Each tensor is cloned, because safetensors refuses tensors that share memory.
    tensors = {name: _storable(tensor).clone() for name, tensor in weights.items()}
    metadata = {
        "format": "pt",
        _CARD: json.dumps(_storable(card.to_dict())),
        _DATASETS: json.dumps(_storable(list(datasets))),
        **({_OOD_FEATURES: ood_features.to_json()} if ood_features else {}),
    }
    require(
        sum(map(len, metadata.values())) <= _MAX_METADATA,
        "The record of the model's training images is too large for a safetensors file. Keep the "
        "checkpoint, or export to .pt2.",
    )
    data = safetensors.torch.save(tensors, metadata)
    with atomic_write(path) as file:
        file.write(data)


class _Writer:
    """Remembers a write's `OSError`, which `torch.save` hides behind a `RuntimeError`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.flush = file, file.flush
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = error
            raise


def _storable(value: Any) -> Any:
    """Converts `value` to what `torch.load(weights_only=True)` accepts, with tensors on the CPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().contiguous()
    if isinstance(value, Mapping):
        return {_storable(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | ListConfig):
        return [_storable(item) for item in value]
    if isinstance(value, tuple):
        return tuple(_storable(item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    raise UserError(
        f"A checkpoint cannot hold a {type(value).__name__}, since loading it would run code. "
        "Every state_dict() must return only tensors, numbers, text, lists and dicts."
    )


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a checkpoint of any release, or another program's weight file.

    Returns:
        The file's content, not yet validated. The weights are under the key `model`.

    Raises:
        UserError: the file is missing, holds no weights, or is from a later release.
        DamagedCheckpoint: the file is damaged, or holds pickled objects.
    """
    file = Path(path).expanduser()
    require(not file.is_dir(), f"{file} is a folder. Name a file in it, such as model_final.pth.")
    require(file.is_file(), f"There is no checkpoint at {file}.")
    content = _load(file)
    require(isinstance(content, Mapping), f"{file} holds no weights by name.")
    if "format_version" in content:
        if type(content["format_version"]) is not int or content["format_version"] < 1:
            raise DamagedCheckpoint(f"{file} is damaged (format_version is no version number).")
        require(
            content["format_version"] <= FORMAT_VERSION,
            f"{file} has checkpoint format {content['format_version']}, from a later release. "
            "Upgrade classifiers.",
        )
        return content
    nested = [content[key] for key in _WEIGHTS_KEYS if isinstance(content.get(key), Mapping)]
    items = (nested[0] if nested else content).items()
    weights = {str(key): value for key, value in items if torch.is_tensor(value)}
    require(weights, f"{file} holds no weights: neither at its top nor under {_WEIGHTS_KEYS}.")
    return {"model": weights}


def _load_safetensors(file: Path) -> dict[str, Any]:
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata() or {}
    weights = safetensors.torch.load_file(file)
    if _CARD not in metadata:
        return weights
    content = {**json.loads(metadata[_CARD]), "model": weights}
    if content["format_version"] <= FORMAT_VERSION:  # `read_checkpoint` refuses a later one.
        ModelCard.from_dict(content)  # The metadata has no checksum that would show damage.
        stored = metadata.get(_OOD_FEATURES)
        content["known"] = None if stored is None else OODFeatures.from_json(stored)
        content[EARLIER_DATASETS] = json.loads(metadata.get(_DATASETS, "[]"))
    return content


def _load(file: Path) -> Any:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    try:
        with stream, warnings.catch_warnings(action="ignore"):
            head = stream.read(9)
            if head.startswith(b"PK"):
                # torch.load skips the checksums, and would take a flipped bit for a weight.
                if name := zipfile.ZipFile(stream).testzip():
                    raise zipfile.BadZipFile(f"wrong checksum of {name}")
            elif head.endswith(b"\0{"):
                return _load_safetensors(file)
            elif not head.startswith(b"\x80"):
                raise ValueError("not a PyTorch or safetensors file" if head else "it is empty")
            stream.seek(0)
            with torch.serialization.safe_globals(_STAND_INS):
                return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            f"{file} is damaged or holds pickled Python objects, which are never loaded because "
            "they can run code. If you trust it, load it yourself and save only its state dict."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # each kind of damage raises another kind of error
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise DamagedCheckpoint(f"{file} is damaged ({reason}).") from error
