"""Counts a dataset's labels in each split: by class, and for numbers by value or by range."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from classifiers.data import ImageDataset
from classifiers.data.datasets.labels import targets_of
from classifiers.tasks import task_named
from classifiers.tasks.classification import Classification
from classifiers.tasks.label_groups import UNKNOWN, label_groups, number_text
from classifiers.utils.errors import some_of


class LabelCounts:
    """The rows of the check's table of classes.

    A dataset with `targets` has a row for each value of each column, such as `stress=rust` or
    `age=20 to under 30`, and one for a column's unknown labels.

    Args:
        splits: marks the images of each split. The first is the training split, if there is one.

    Attributes:
        names: the name of each row.
        findings: the entries `classes` and `imbalance` of the check's findings, with `columns` or
            `num_unknown_labels` where they apply.
        warnings: about classes without training images.
    """

    def __init__(self, dataset: ImageDataset, splits: Mapping[str, np.ndarray]) -> None:
        self._labels, self._splits = dataset.labels, splits
        self._masks: dict[str, np.ndarray] = {}
        self._class_sizes: list[dict[str, int]] = []  # in the first split, for each set of classes
        self.findings: dict[str, Any] = {}
        if targets_of(dataset):
            self._count_columns(dataset)
        else:
            self._count_classes(dataset.classes)
        self.names = list(self.findings["classes"])
        sizes = [[size for size in group.values() if size] or [1] for group in self._class_sizes]
        self.findings["imbalance"] = max((max(n) / min(n) for n in sizes), default=None)
        absent = [name for group in self._class_sizes for name, size in group.items() if not size]
        self.warnings = [f"These classes have no training images: {some_of(absent)}."] * bool(
            absent
        )

    def members(self, row: int) -> np.ndarray:
        """Marks the images that one row counts."""
        if self._masks:
            return self._masks[self.names[row]]
        return self._labels[:, row] > 0 if self._labels.ndim == 2 else self._labels == row

    def _count_classes(self, classes: list[str]) -> None:
        def count(labels: np.ndarray) -> list[int]:
            if labels.ndim == 2:
                return np.count_nonzero(labels > 0, 0).tolist()
            return np.bincount(labels, minlength=len(classes)).tolist()

        counts = {split: count(self._labels[mask]) for split, mask in self._splits.items()}
        self.findings["classes"] = {
            name: {split: column[label] for split, column in counts.items()}
            for label, name in enumerate(classes)
        }
        self._class_sizes.append(dict(zip(classes, next(iter(counts.values())))))
        if num_unknown := int(np.isnan(self._labels).sum()):
            self.findings["num_unknown_labels"] = num_unknown

    def _count_columns(self, dataset: ImageDataset) -> None:
        first_split = next(iter(self._splits.values()))
        columns: dict[str, dict[str, Any]] = {}
        parts = task_named(dataset.task, dataset.targets).parts
        for target, part, labels in zip(dataset.targets, parts, self._labels.T):
            groups = {f"{target.name}={k}": v for k, v in label_groups(target, labels).items()}
            is_unknown = np.isnan(labels)
            columns[target.name] = {"task": target.task, "num_unknown": int(is_unknown.sum())}
            if isinstance(part.task, Classification):
                sizes = {name: int((mask & first_split).sum()) for name, mask in groups.items()}
                self._class_sizes.append(sizes)
                columns[target.name]["num_classes"] = len(groups)
            elif len(known := labels[~is_unknown]):
                columns[target.name] |= _describe_numbers(known)
            self._masks |= groups
            if is_unknown.any():
                self._masks[f"{target.name} {UNKNOWN}"] = is_unknown
        self.findings["columns"] = columns
        self.findings["classes"] = {
            name: {split: int((mask & rows).sum()) for split, rows in self._splits.items()}
            for name, mask in self._masks.items()
        }


def _describe_numbers(values: np.ndarray) -> dict[str, float]:
    figures = {"min": values.min(), "median": np.median(values), "max": values.max()}
    return {name: float(number_text(value)) for name, value in figures.items()}


def describe_column(column: Mapping[str, Any]) -> str:
    """Puts an entry of the findings' `columns` into words."""
    parts = [f"{column['num_classes']:,} classes"] if "num_classes" in column else []
    if "median" in column:
        low, median, high = (number_text(column[key]) for key in ("min", "median", "max"))
        parts.append(f"numbers from {low} to {high}, median {median}")
    if column["num_unknown"]:
        parts.append(f"{column['num_unknown']:,} unknown")
    return ", ".join(parts)
