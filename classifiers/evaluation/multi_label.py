"""What a model said about each image, with several labels an image."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from classifiers.checkpoint.card import LABEL_SEPARATOR
from classifiers.errors import require
from classifiers.evaluation import metrics
from classifiers.evaluation.predictions import Scored
from classifiers.modeling.tasks import MultiLabel


@dataclass
class MultiLabelPredictions(Scored):
    """`labels` and `logits` are images x classes. An image is correct if all of its labels are."""

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    logits: np.ndarray
    losses: np.ndarray
    classes: Sequence[str] = ()
    unreadable: dict[str, str] = field(default_factory=dict)
    trained_on: np.ndarray | None = None

    TITLES = (
        ("mean_average_precision", "mean average precision"),
        ("f1_macro", "macro F1"),
        ("f1_micro", "micro F1"),
        ("exact_match", "exact match"),
    )
    SHARE_CORRECT = "exact_match"

    @staticmethod
    def measure(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        targets = (task := MultiLabel()).targets(labels, logits)
        return torch.cat([task.losses(logits, targets)[:, None], targets, logits], 1)

    @classmethod
    def gather(cls, rows: np.ndarray, num_logits: int, **known: Any) -> "MultiLabelPredictions":
        losses, labels, logits = np.split(rows, [1, 1 + num_logits], 1)
        require(np.isin(labels, (0, 1)).all(), "To be scored, each label must be 0 or 1.")
        return cls(labels=labels.astype(bool), logits=logits, losses=losses[:, 0], **known)

    @functools.cached_property
    def predicted(self) -> np.ndarray:
        return self.logits > 0

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        return np.nan_to_num(expit(self.logits))

    @functools.cached_property
    def is_broken(self) -> np.ndarray:
        return np.isnan(self.logits).any(1)

    @functools.cached_property
    def correct(self) -> np.ndarray:
        return (self.predicted == self.labels).all(1) & ~self.is_broken

    @functools.cached_property
    def confidence(self) -> np.ndarray:  # type: ignore[override]
        return np.nan_to_num(
            MultiLabel().confidence(torch.from_numpy(self.logits).sigmoid()).numpy()
        )

    @property
    def label_probability(self) -> np.ndarray:
        """Of the given answer that the model doubts most, be it a yes or a no."""
        return np.where(self.labels, self.probabilities, 1 - self.probabilities).min(1)

    def against_chance(self) -> tuple[str, float, float]:
        (key, title), shares = self.TITLES[0], self.labels.mean(0)
        return title, self.summary()[key], float(shares[shares > 0].mean() if shares.any() else 1)

    def most_disputed(self) -> np.ndarray:
        return np.lexsort((-self.losses, self.label_probability))

    def cell(self, labels: np.ndarray) -> str:
        return LABEL_SEPARATOR.join(map(self.name, np.flatnonzero(labels).tolist()))

    def calibration_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return self.probabilities.ravel(), self.labels.ravel()

    @functools.cached_property
    def per_class(self) -> dict[str, dict[str, Any]]:
        counts = (
            mask.sum(0) for mask in (self.labels, self.predicted, self.labels & self.predicted)
        )
        table = metrics.class_table(self.name, *counts)
        for label, (truth, scores) in enumerate(zip(self.labels.T, self.logits.T)):
            if row := table.get(self.name(label)):
                row["average_precision"] = metrics.average_precision(truth, scores)
        return table

    def summary(self) -> dict[str, float]:
        rows, claimed = self.per_class.values(), int(self.labels.sum() + self.predicted.sum())
        precisions = [row["average_precision"] for row in rows if row["support"]]
        return {
            "mean_average_precision": sum(precisions) / max(len(precisions), 1),
            "f1_macro": sum(row["f1"] for row in rows) / max(len(rows), 1),
            "f1_micro": 2 * int((self.labels & self.predicted).sum()) / max(claimed, 1),
            "exact_match": float(self.correct.mean()),
            **self._totals(),
        }
