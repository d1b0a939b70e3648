"""What a model said about each image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from classifiers.errors import require
from classifiers.evaluation import metrics
from classifiers.files import atomic_write, write_csv


class Scored:
    """Results, a row an image, in the dataset's order. Each task has a subclass."""

    TITLES: ClassVar[tuple[tuple[str, str], ...]]  # the scores that are shares, with their names
    SHARE_CORRECT: ClassVar[str]  # the one that is the mean of `correct`

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    losses: np.ndarray
    confidence: np.ndarray
    classes: Sequence[str]
    unreadable: dict[str, str]  # the reason, by path
    trained_on: np.ndarray | None  # None where that is not known
    predicted: Any
    correct: Any
    is_broken: Any  # the logits were not finite
    label_probability: Any
    per_class: Any

    @staticmethod
    def measure(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """What is kept of a batch: a row of floats for each image, made on its device."""
        raise NotImplementedError

    @classmethod
    def gather(cls, rows: np.ndarray, num_logits: int, **known: Any) -> "Scored":
        """From all rows of `measure`, and the fields that are the same for every task."""
        raise NotImplementedError

    def summary(self) -> dict[str, float]:
        raise NotImplementedError

    def against_chance(self) -> tuple[str, float, float]:
        """The title of a score, its value, and what guessing would give."""
        raise NotImplementedError

    def most_disputed(self) -> np.ndarray:
        """The rows, those with the likeliest wrong label first."""
        raise NotImplementedError

    def cell(self, label: Any) -> str:
        """One image's label or prediction, as text."""
        return self.name(label)

    def calibration_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities, and whether each came true."""
        return self.confidence, self.correct

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, label: int) -> str:
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    def _totals(self) -> dict[str, float]:
        loss = float(self.losses.mean(dtype=np.float64))
        return {"loss": loss, "num_images": len(self), "num_unreadable": len(self.unreadable)}

    def row(self, n: int) -> tuple[str, str, str, str]:
        label, guess = self.cell(self.labels[n]), self.cell(self.predicted[n])
        return self.paths[n], label, guess, f"{self.confidence[n]:.6f}"

    def write(self, path: Path) -> None:
        header = ["path", "label", "prediction", "confidence"]
        with atomic_write(path, text=True) as file:
            write_csv(file, header, map(self.row, range(len(self))))


@dataclass
class Predictions(Scored):
    """With one label an image: a few numbers for each. Logits would take images x classes."""

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    predicted: np.ndarray  # -1 where the logits were not finite
    confidence: np.ndarray
    losses: np.ndarray
    in_top5: np.ndarray
    classes: Sequence[str] = ()
    unreadable: dict[str, str] = field(default_factory=dict)
    trained_on: np.ndarray | None = None

    TITLES = (
        ("accuracy", "top-1 accuracy"),
        ("top5_accuracy", "top-5"),
        ("balanced_accuracy", "balanced accuracy"),
    )
    SHARE_CORRECT = "accuracy"

    @staticmethod
    def measure(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        require(
            labels.numel() == len(logits),
            "To be scored, an image needs one class number. For several labels an image, set "
            "model.task=multi_label.",
        )
        labels, count, log_p = labels.reshape(-1).long(), logits.shape[1], logits.log_softmax(1)
        valid = ~log_p.isnan().any(1)
        predicted = torch.where(valid, logits.argmax(1), -1)
        top5 = logits.topk(min(5, count)).indices
        in_top5 = ((top5 == labels[:, None]).any(1) | (predicted == labels)) & valid
        losses = -log_p.gather(1, labels.clamp(0, count - 1)[:, None])[:, 0]
        columns = (labels, predicted, log_p.amax(1).exp().nan_to_num(), losses, in_top5)
        return torch.stack([column.float() for column in columns], 1)

    @classmethod
    def gather(cls, rows: np.ndarray, num_logits: int, **known: Any) -> "Predictions":
        labels, predicted, confidence, losses, in_top5 = rows.T
        require(
            labels.min() >= 0 and labels.max() < num_logits,
            f"The labels run from {labels.min():.0f} to {labels.max():.0f}, but the model has "
            f"{num_logits} outputs. Set model.model.num_classes to the number of classes.",
        )
        known |= {"labels": labels.astype(np.int64), "predicted": predicted.astype(np.int64)}
        return cls(confidence=confidence, losses=losses, in_top5=in_top5.astype(bool), **known)

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def is_broken(self) -> np.ndarray:
        return self.predicted < 0

    @property
    def label_probability(self) -> np.ndarray:
        return np.exp(-self.losses)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that occur."""
        support, hits = np.bincount(self.labels), np.bincount(self.labels, self.correct)
        return float((hits[support > 0] / support[support > 0]).mean())

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        size = int(max(self.labels.max(), self.predicted.max())) + 1
        columns = (self.labels, self.predicted[~self.is_broken], self.labels[self.correct])
        return metrics.class_table(self.name, *(np.bincount(c, minlength=size) for c in columns))

    def against_chance(self) -> tuple[str, float, float]:
        return "balanced accuracy", self.balanced_accuracy, 1 / len(np.unique(self.labels))

    def most_disputed(self) -> np.ndarray:
        """By how much likelier the model finds another class than the label, then by loss."""
        margin = np.where(self.correct, -1, np.nan_to_num(self.confidence - self.label_probability))
        return np.lexsort((-self.losses, -margin))

    def summary(self) -> dict[str, float]:
        return {
            "accuracy": float(self.correct.mean()),
            "top5_accuracy": float(self.in_top5.mean()),
            "balanced_accuracy": self.balanced_accuracy,
            **self._totals(),
        }
