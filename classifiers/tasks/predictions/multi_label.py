"""The results of a model that answers yes or no for each class."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from classifiers.runtime.results import LABEL_SEPARATOR
from classifiers.tasks.metrics import Counts
from classifiers.tasks.predictions.base import Cells
from classifiers.tasks.predictions.classes import ClassPredictions


@dataclass(kw_only=True)
class MultiLabelPredictions(ClassPredictions):
    """`labels`, `predicted` and `unknown` are masks of images x classes.

    An unknown label is False in `labels`, and counts in no score. An image is correct if all its
    known labels are predicted.
    """

    TITLES: ClassVar = {
        "mean_average_precision": "mean average precision",
        "f1_macro": "macro F1",
        "f1_micro": "micro F1",
        "exact_match": "exact match",
        "roc_auc": "ROC-AUC",
        "specificity": "specificity",
    }
    PROGRESS_TITLES: ClassVar = {"mean_average_precision": "mAP"}
    CURVE_TITLES: ClassVar = {
        "mean_average_precision": "mAP",
        "f1_macro": "F1",
        "ema_mean_average_precision": "EMA",
    }
    COMPARED_TITLES: ClassVar = {"mean_average_precision": "mAP"}
    SHARE_CORRECT = "exact_match"
    REPORT_WORDS: ClassVar = {
        "curve_title": "Validation scores",
        "mistakes_title": "Most confident mistakes",
        "mistakes": "mistakes",
        "if_broken": "they count as wrong",
        "curves": "The curves set each class against the rest, at every threshold.",
        "heatmap_subject": "a class that it got wrong",
        "prediction_caption": "model:",
        "heatmap_caption": "map:",
        "overconfidence": "overrates a label",
        "binned_items": "answers",
    }

    lowest_probability: np.ndarray  # among each image's true answers, whether yes or no
    has_nan: np.ndarray
    bins: np.ndarray  # `bin_sums` of each image's answers
    unknown: np.ndarray

    @functools.cached_property
    def _judged(self) -> np.ndarray:
        """The predicted classes, where the label is known."""
        return self.predicted & ~self.unknown

    @functools.cached_property
    def _known_counts(self) -> np.ndarray:
        return len(self) - self.unknown.sum(0)

    @functools.cached_property
    def _has_unknown(self) -> bool:
        return bool(self.unknown.any())

    @functools.cached_property
    def correct(self) -> np.ndarray:
        return (self._judged == self.labels).all(1) & ~self.is_broken

    @property
    def is_broken(self) -> np.ndarray:
        return self.has_nan

    @property
    def label_probability(self) -> np.ndarray:
        return self.lowest_probability

    def most_disputed(self) -> np.ndarray:
        return np.lexsort((-self.losses, self.label_probability))

    def explained_logit(self, row: int) -> int:
        """Prefers a class that is wrongly predicted to one that is missed."""
        predicted = self._judged[row]
        return int(np.argmax((predicted != self.labels[row]) * (1 + predicted)))

    def class_masks(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        return self.labels[:, label], self._judged[:, label]

    def num_known(self, label: int) -> int:
        return int(self._known_counts[label])

    def summary(self) -> dict[str, Any]:
        return {
            "f1_micro": float(self.class_counts().total().f1),
            "exact_match": float(self.correct.mean()),
            **self.common_metrics(),
        }

    def common_metrics(self) -> dict[str, Any]:
        """The loss is the mean over the known labels, though `losses` count a 0 for the others."""
        scores, num_known = super().common_metrics(), max(int(self._known_counts.sum()), 1)
        return scores | {"loss": scores["loss"] * (self.unknown.size / num_known)}

    def details(self) -> dict[str, Any]:
        count = int(self.unknown.sum())
        return super().details() | ({"num_unknown_labels": count} if count else {})

    @classmethod
    def detail_keys(cls) -> tuple[str, ...]:
        return *super().detail_keys(), "num_unknown_labels"

    def class_counts(self) -> Counts:
        return Counts.of_masks(self._judged, self.labels)

    def against_chance(self) -> tuple[str, float, float]:
        shares = self.labels.sum(0) / np.maximum(self._known_counts, 1)
        chance = float(shares[shares > 0].mean() if shares.any() else 1)
        return "mean average precision", self.common_metrics()["mean_average_precision"], chance

    def calibration_bins(self) -> np.ndarray:
        return self.bins.sum(0, dtype=np.float64)

    def cell(self, label: np.ndarray) -> str:
        return LABEL_SEPARATOR.join(map(self.name, np.flatnonzero(label).tolist()))

    def cells(self, row: int) -> Cells:
        unknown = {"unknown": self.cell(self.unknown[row])} if self._has_unknown else {}
        return super().cells(row) | unknown

    def caption(self, row: int) -> Cells:
        """Leaves out predictions that cannot be judged, since they would look like mistakes."""
        return super().caption(row) | {"prediction": self.cell(self._judged[row]) or "none"}

    @staticmethod
    def parse_cell(cell: str) -> frozenset[str]:
        return frozenset(filter(None, cell.split(LABEL_SEPARATOR)))

    @staticmethod
    def classes_judged(labels: frozenset[str], changed: frozenset[str]) -> frozenset[str]:
        """A class also gains an image that it is no longer wrongly predicted for."""
        return changed
