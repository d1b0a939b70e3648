"""What a model said about each image, with several labels an image."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from classifiers.checkpoint.card import LABEL_SEPARATOR
from classifiers.errors import require
from classifiers.evaluation import metrics
from classifiers.evaluation.odds import Odds
from classifiers.evaluation.predictions import Measured, Scored
from classifiers.evaluation.ranking import Ranking
from classifiers.modeling.tasks import MultiLabel, Thresholds


@dataclass
class MultiLabelPredictions(Scored):
    """`labels` and `predicted` are masks of images x classes. An image is correct if they agree."""

    indices: np.ndarray
    paths: list[str]
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray
    label_probability: np.ndarray  # of the given answer that the model doubts most, yes or no
    is_broken: np.ndarray
    bins: np.ndarray  # `metrics.bin_sums` of each image's answers
    classes: Sequence[str] = ()
    unreadable: dict[str, str] = field(default_factory=dict)
    trained_on: np.ndarray | None = None
    rankings: dict[int, Ranking] = field(default_factory=dict)
    odds: list[Odds] = field(default_factory=list)
    odds_of: Callable[[int], np.ndarray] | None = None

    TITLES = (
        ("mean_average_precision", "mean average precision"),
        ("f1_macro", "macro F1"),
        ("f1_micro", "micro F1"),
        ("exact_match", "exact match"),
        ("roc_auc", "ROC-AUC"),
        ("specificity", "specificity"),
    )
    SHARE_CORRECT = "exact_match"

    @staticmethod
    def measure(logits: torch.Tensor, labels: torch.Tensor, thresholds: Thresholds) -> Measured:
        targets = (task := MultiLabel()).targets(labels, logits)
        truth, probabilities = targets == 1, task.probabilities(logits)
        require((truth | (targets == 0)).all(), "To be scored, each label must be 0 or 1.")
        finite = probabilities.nan_to_num()
        kept = {
            "labels": truth,
            "predicted": task.decisions(probabilities, thresholds),
            "confidence": task.confidence(probabilities, thresholds).nan_to_num(),
            "losses": task.losses(logits, targets),
            "label_probability": torch.where(truth, finite, 1 - finite).amin(1),
            "is_broken": logits.isnan().any(1),
            "bins": torch.from_numpy(metrics.bin_sums(finite.numpy(), truth.numpy())).float(),
        }
        return Measured(kept, logits, truth)

    @functools.cached_property
    def correct(self) -> np.ndarray:
        return (self.predicted == self.labels).all(1) & ~self.is_broken

    def against_chance(self) -> tuple[str, float, float]:
        (key, title), shares = self.TITLES[0], self.labels.mean(0)
        return title, self.summary()[key], float(shares[shares > 0].mean() if shares.any() else 1)

    def most_disputed(self) -> np.ndarray:
        return np.lexsort((-self.losses, self.label_probability))

    def mistaken_class(self, row: int) -> int:
        """One that is claimed wrongly, or else one that is missed."""
        claimed = self.predicted[row]
        return int(np.argmax((claimed != self.labels[row]) * (1 + claimed)))

    def cell(self, labels: np.ndarray) -> str:
        return LABEL_SEPARATOR.join(map(self.name, np.flatnonzero(labels).tolist()))

    def calibration_bins(self) -> np.ndarray:
        return self.bins.sum(0, dtype=np.float64)

    def class_counts(self) -> list[np.ndarray]:
        return [mask.sum(0) for mask in (self.labels, self.predicted, self.labels & self.predicted)]

    def summary(self) -> dict[str, float]:
        support, predicted, hits = (int(counts.sum()) for counts in self.class_counts())
        return {
            "f1_micro": 2 * hits / max(support + predicted, 1),
            "exact_match": float(self.correct.mean()),
            **self._totals(),
        }
