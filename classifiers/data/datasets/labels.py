"""Reads the class names, labels and paths of any dataset, whether built in or torchvision's."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset, TensorDataset

from classifiers.checkpoint import Target
from classifiers.data.datasets.target_labels import logit_members, rarest_strata
from classifiers.data.index.names import class_name
from classifiers.tasks import DEFAULT_TASK, TASKS
from classifiers.utils.errors import UserError, require, some_of


def classes_of(dataset: Any) -> list[str] | None:
    """Returns the dataset's class names, or None if it has none."""
    if isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    names = getattr(dataset, "wnids", None) or getattr(dataset, "classes", None)
    return None if names is None else [class_name(str(name)) for name in names]


def labels_of(dataset: Any) -> np.ndarray:
    """Returns all labels without loading any image. Raises `UserError` if that is not possible."""
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset)[np.asarray(dataset.indices)]
    if isinstance(dataset, TensorDataset):
        return dataset.tensors[1].numpy()
    for attribute in ("labels", "targets"):
        if hasattr(dataset, attribute):
            return np.asarray(getattr(dataset, attribute))
    raise UserError("Balancing classes needs a dataset with `labels` or `targets`.")


def path_of(dataset: Any, index: int) -> str:
    """Returns the path of a sample's file, or its index if the dataset gives no paths."""
    if isinstance(dataset, Subset):
        return path_of(dataset.dataset, dataset.indices[index])
    if callable(getattr(dataset, "path", None)):
        return str(dataset.path(index))
    if hasattr(dataset, "loader") and hasattr(dataset, "samples"):  # torchvision's ImageFolder
        return str(dataset.samples[index][0])
    return str(index)


def task_of(dataset: Any) -> str:
    if isinstance(dataset, Subset):
        return task_of(dataset.dataset)
    task = getattr(dataset, "task", None)  # other libraries' datasets may mean something else by it
    return task if isinstance(task, str) and task in TASKS else DEFAULT_TASK


def targets_of(dataset: Any) -> tuple[Target, ...]:
    """Returns the columns of a dataset of numbers or of several outputs, and otherwise nothing."""
    if isinstance(dataset, Subset):
        return targets_of(dataset.dataset)
    targets = getattr(dataset, "targets", None)  # torchvision's datasets keep their labels here
    are_columns = isinstance(targets, list | tuple) and targets and isinstance(targets[0], Target)
    return tuple(targets or ()) if are_columns else ()


def class_masks(dataset: Any) -> np.ndarray:
    """Returns a mask, images x classes, for a dataset whose labels are rows."""
    labels, targets = labels_of(dataset), targets_of(dataset)
    return logit_members(labels, targets) if targets else labels > 0


def class_sizes(dataset: Any, num_classes: int) -> np.ndarray:
    """Returns the number of images in each class. For a number, it counts those that have one."""
    labels = class_masks(dataset) if targets_of(dataset) else labels_of(dataset)
    if labels.ndim == 2:
        return np.nansum(labels, 0, float)
    return np.bincount(labels, minlength=num_classes)


def rarest_labels(dataset: Any) -> np.ndarray:
    """Returns the rarest class of each image, for class-balanced sampling.

    Multi-label images without any label form an extra class.
    """
    if (labels := labels_of(dataset)).ndim == 1:
        return labels
    if targets := targets_of(dataset):
        return rarest_strata(labels, targets)
    rarest = np.full(len(labels), labels.shape[1])
    for label in np.argsort(-np.nansum(labels, 0, float), kind="stable"):
        rarest[labels[:, label] > 0] = label
    return rarest


def fingerprint_of(dataset: Any) -> str:
    """Returns a hash of an ordinary dataset's labels and file names, as far as it exposes them."""
    digest = hashlib.sha256()
    with contextlib.suppress(UserError):
        digest.update(repr(labels_of(dataset).tolist()).encode())
    for index in range(len(dataset)):
        digest.update(os.fsencode(os.path.basename(path_of(dataset, index))))
    return digest.hexdigest()[:16]


def map_classes(
    names: Sequence[str], model_classes: Sequence[str], used: Sequence[int]
) -> np.ndarray:
    """Returns the position of each of `names` in `model_classes`, or -1 if it is not there.

    Raises:
        UserError: if a name whose index is in `used` is not there.
    """
    position = {name: index for index, name in enumerate(model_classes)}
    unknown = [names[index] for index in used if names[index] not in position]
    require(
        not unknown,
        f"The evaluation data has classes that the model does not: {some_of(map(repr, unknown))}. "
        f"Its classes are {some_of(map(repr, model_classes))}. Rename or remove those, or train "
        "on them.",
    )
    return np.array([position.get(name, -1) for name in names], np.int32)


class Relabelled(Dataset):
    """Wraps an ordinary dataset and renumbers its labels to match `classes`, by name."""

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
