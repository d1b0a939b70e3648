"""What a model said about each image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from classifiers.files import atomic_write, write_csv


@dataclass
class Predictions:
    """A few numbers an image, in the dataset's order. Logits would take images x classes."""

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    predicted: np.ndarray  # -1 where the logits were not finite
    confidence: np.ndarray
    losses: np.ndarray
    in_top5: np.ndarray
    classes: Sequence[str] = ()
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason, by path
    trained_on: np.ndarray | None = None  # None where that is not known

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    def name(self, label: int) -> str:
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that occur."""
        support, hits = np.bincount(self.labels), np.bincount(self.labels, self.correct)
        return float((hits[support > 0] / support[support > 0]).mean())

    def summary(self) -> dict[str, float]:
        return {
            "accuracy": float(self.correct.mean()),
            "top5_accuracy": float(self.in_top5.mean()),
            "balanced_accuracy": self.balanced_accuracy,
            "loss": float(self.losses.mean(dtype=np.float64)),
            "num_images": len(self),
            "num_unreadable": len(self.unreadable),
        }

    def row(self, n: int) -> tuple[str, str, str, str]:
        label, guess = self.name(self.labels[n]), self.name(self.predicted[n])
        return self.paths[n], label, guess, f"{self.confidence[n]:.6f}"

    def write(self, path: Path) -> None:
        header = ["path", "label", "prediction", "confidence"]
        with atomic_write(path, text=True) as file:
            write_csv(file, header, map(self.row, range(len(self))))
