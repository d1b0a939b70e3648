"""Class names and labels of any dataset, ours or torchvision's."""

import contextlib
import hashlib
import os
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset, TensorDataset

from classifiers.data.batch import path_of
from classifiers.errors import UserError, require, some_of


def class_name(text: str) -> str:
    """macOS stores "é" as two code points and other systems as one. It is the same name."""
    return unicodedata.normalize("NFC", text)


def classes_of(dataset: Any) -> list[str] | None:
    if isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    return None if names is None else [class_name(str(name)) for name in names]


def labels_of(dataset: Any) -> np.ndarray:
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset)[np.asarray(dataset.indices)]
    if isinstance(dataset, TensorDataset):
        return dataset.tensors[1].numpy()
    for attribute in ("labels", "targets"):
        if hasattr(dataset, attribute):
            return np.asarray(getattr(dataset, attribute))
    raise UserError("Balancing classes needs a dataset with `labels` or `targets`.")


def balancing_weights(dataset: Any, num_classes: int) -> list[float]:
    """Inverse to each class's size, and one on average over the images."""
    counts = np.bincount(labels_of(dataset), minlength=num_classes)
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()


def fingerprint_of(dataset: Any) -> str:
    """Changes with an ordinary dataset's labels and file names, as far as it shows them."""
    digest = hashlib.sha256()
    with contextlib.suppress(UserError):
        digest.update(repr(labels_of(dataset).tolist()).encode())
    for index in range(len(dataset)):
        digest.update(os.fsencode(os.path.basename(path_of(dataset, index))))
    return digest.hexdigest()[:16]


def map_classes(names: Sequence[str], known: Sequence[str], used: Sequence[int]) -> np.ndarray:
    """For each of `names`, its position in `known`. Those that are `used` must be there."""
    position = {name: index for index, name in enumerate(known)}
    unknown = [names[index] for index in used if names[index] not in position]
    require(
        not unknown,
        f"The evaluation data has classes that the model does not: {some_of(map(repr, unknown))}. "
        f"Its classes are {some_of(map(repr, known))}. Rename or remove those, or train on them.",
    )
    return np.array([position.get(name, -1) for name in names], np.int32)


class Relabelled(Dataset):
    """An ordinary dataset with its labels mapped, by name, to other `classes`."""

    def __init__(self, dataset: Any, classes: Sequence[str]) -> None:
        names = classes_of(dataset) or []
        self.dataset, self.classes = dataset, list(classes)
        self._mapping = map_classes(names, classes, range(len(names)))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.dataset[index]
        return image, int(self._mapping[label])

    def path(self, index: int) -> str:
        return path_of(self.dataset, index)
