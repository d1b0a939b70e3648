"""What a model said about each image."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from classifiers.errors import require
from classifiers.evaluation import metrics
from classifiers.evaluation.odds import Odds, softmax_odds
from classifiers.evaluation.ranking import Ranking
from classifiers.files import atomic_write, write_csv
from classifiers.modeling.tasks import SingleLabel, Thresholds

BROKEN, NO_CLASS = -1, -2  # predicted where the logits are not finite, or reach no threshold


class Measured(NamedTuple):
    kept: dict[str, torch.Tensor]  # fields of a `Scored`, a row an image
    odds: torch.Tensor  # images x classes: the log-odds of each probability
    truth: torch.Tensor  # images x classes: the labels, as a mask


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
    rankings: dict[int, Ranking]  # by class, for those that occur
    odds: list[Odds]  # this process's share of the scores behind them
    odds_of: Callable[[int], np.ndarray] | None  # by row; on rank 0, if they were asked for

    @staticmethod
    def measure(logits: torch.Tensor, labels: torch.Tensor, thresholds: Thresholds) -> Measured:
        """All that is decided about some images, from float32 logits on the host."""
        raise NotImplementedError

    def class_counts(self) -> list[np.ndarray]:
        """Each class's images, predictions and hits."""
        raise NotImplementedError

    def summary(self) -> dict[str, float]:
        raise NotImplementedError

    def against_chance(self) -> tuple[str, float, float]:
        """The title of a score, its value, and what guessing would give."""
        raise NotImplementedError

    def most_disputed(self) -> np.ndarray:
        """The rows, those with the likeliest wrong label first."""
        raise NotImplementedError

    def mistaken_class(self, row: int) -> int:
        """The class that a wrong answer is most about."""
        return int((self.predicted if self.predicted[row] >= 0 else self.labels)[row])

    def cell(self, label: Any) -> str:
        """One image's label or prediction, as text."""
        return "" if label == NO_CLASS else self.name(label)

    def calibration_bins(self) -> np.ndarray:
        """`metrics.bin_sums` of all images together. Thresholds play no part."""
        raise NotImplementedError

    @functools.cached_property
    def per_class(self) -> dict[str, dict[str, Any]]:
        return metrics.class_table(self.name, self.class_counts(), len(self), self.rankings)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, label: int) -> str:
        if label == NO_CLASS:
            return "no class"
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    def _totals(self) -> dict[str, float]:
        loss = float(self.losses.mean(dtype=np.float64))
        means = metrics.class_means(self.per_class)
        return means | {
            "loss": loss,
            "num_images": len(self),
            "num_unreadable": len(self.unreadable),
        }

    def row(self, n: int) -> tuple[str, str, str, str]:
        label, guess = self.cell(self.labels[n]), self.cell(self.predicted[n])
        return self.paths[n], label, guess, f"{self.confidence[n]:.6f}"

    def write(self, path: Path) -> None:
        header = ["path", "label", "prediction", "confidence"]
        with atomic_write(path, text=True) as file:
            write_csv(file, header, map(self.row, range(len(self))))

    def write_probabilities(self, path: Path) -> None:
        odds_of: Any = self.odds_of
        header = ["path", "label", *(f"probability_{self.name(n)}" for n in range(len(odds_of(0))))]
        rows = (
            (*self.row(n)[:2], *map("{:.6f}".format, expit(odds_of(n).astype(float)).tolist()))
            for n in range(len(self))
        )
        with atomic_write(path, text=True) as file:
            write_csv(file, header, rows)


@dataclass
class Predictions(Scored):
    """With one label an image: a few numbers for each. Logits would take images x classes."""

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    predicted: np.ndarray  # a class, `BROKEN` or `NO_CLASS`
    confidence: np.ndarray
    losses: np.ndarray
    in_top5: np.ndarray
    classes: Sequence[str] = ()
    unreadable: dict[str, str] = field(default_factory=dict)
    trained_on: np.ndarray | None = None
    rankings: dict[int, Ranking] = field(default_factory=dict)
    odds: list[Odds] = field(default_factory=list)
    odds_of: Callable[[int], np.ndarray] | None = None
    likeliest: np.ndarray | None = None  # with thresholds: the top probability, and if it is right

    TITLES = (
        ("accuracy", "top-1 accuracy"),
        ("top5_accuracy", "top-5"),
        ("balanced_accuracy", "balanced accuracy"),
        ("f1_macro", "macro F1"),
        ("mean_average_precision", "mean average precision"),
        ("roc_auc", "ROC-AUC"),
        ("specificity", "specificity"),
    )
    SHARE_CORRECT = "accuracy"

    @staticmethod
    def measure(logits: torch.Tensor, labels: torch.Tensor, thresholds: Thresholds) -> Measured:
        require(
            labels.numel() == len(logits),
            "To be scored, an image needs one class number. For several labels an image, set "
            "model.task=multi_label.",
        )
        labels, count, log_p = labels.reshape(-1).long(), logits.shape[1], logits.log_softmax(1)
        require(
            labels.min() >= 0 and labels.max() < count,
            f"The labels run from {labels.min()} to {labels.max()}, but the model has "
            f"{count} outputs. Set model.model.num_classes to the number of classes.",
        )
        valid = ~log_p.isnan().any(1)
        predicted, confidence, kept = logits.argmax(1), log_p.amax(1).exp(), {}
        if thresholds:
            is_right = (predicted == labels) & valid
            kept["likeliest"] = torch.stack([confidence.nan_to_num(), is_right], 1)
            probabilities = (task := SingleLabel()).probabilities(logits)
            has_class, predicted = task.decisions(probabilities, thresholds).max(1)
            predicted = torch.where(has_class, predicted, NO_CLASS)
            confidence = task.confidence(probabilities, thresholds)
        predicted = torch.where(valid, predicted, BROKEN)
        top5 = logits.topk(min(5, count)).indices
        kept |= {
            "labels": labels,
            "predicted": predicted,
            "confidence": confidence.nan_to_num(),
            "losses": -log_p.gather(1, labels[:, None])[:, 0],
            "in_top5": ((top5 == labels[:, None]).any(1) | (predicted == labels)) & valid,
        }
        odds = softmax_odds(logits).masked_fill_(~valid[:, None], torch.nan)
        return Measured(kept, odds, labels[:, None] == torch.arange(count))

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def is_broken(self) -> np.ndarray:
        return self.predicted == BROKEN

    @property
    def label_probability(self) -> np.ndarray:
        return np.exp(-self.losses)

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that occur."""
        support, hits = np.bincount(self.labels), np.bincount(self.labels, self.correct)
        return float((hits[support > 0] / support[support > 0]).mean())

    def calibration_bins(self) -> np.ndarray:
        pair = (self.confidence, self.correct) if self.likeliest is None else self.likeliest.T
        return metrics.bin_sums(*(column[None] for column in pair))[0]

    def class_counts(self) -> list[np.ndarray]:
        size = int(max(self.labels.max(), self.predicted.max())) + 1
        columns = (self.labels, self.predicted[self.predicted >= 0], self.labels[self.correct])
        return [np.bincount(column, minlength=size) for column in columns]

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
