"""Class names and labels of any dataset, ours or torchvision's."""

import contextlib
import hashlib
import os
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset, TensorDataset

from classifiers.checkpoint.card import MULTI_LABEL, SINGLE_LABEL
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


def task_of(dataset: Any) -> str:
    if isinstance(dataset, Subset):
        return task_of(dataset.dataset)
    return MULTI_LABEL if getattr(dataset, "task", None) == MULTI_LABEL else SINGLE_LABEL


def class_sizes(dataset: Any, num_classes: int) -> np.ndarray:
    labels = labels_of(dataset)
    return labels.sum(0, float) if labels.ndim == 2 else np.bincount(labels, minlength=num_classes)


def rarest_labels(dataset: Any) -> np.ndarray:
    """One class for each image, to draw it by. Images with no label are a class of their own."""
    if (labels := labels_of(dataset)).ndim == 1:
        return labels
    rarest = np.full(len(labels), labels.shape[1])
    for label in np.argsort(-labels.sum(0, float), kind="stable"):
        rarest[labels[:, label] > 0] = label
    return rarest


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
        self.task = task_of(dataset)
        self._mapping = map_classes(names, classes, range(len(names)))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = self.dataset[index]
        if not np.ndim(label):
            return image, int(self._mapping[label])
        row = np.zeros(len(self.classes), np.float32)
        row[self._mapping] = label
        return image, row

    def path(self, index: int) -> str:
        return path_of(self.dataset, index)
