"""The results of an output that has exactly one class for each image."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from classifiers.tasks.metrics import Counts, bin_sums
from classifiers.tasks.predictions.classes import ClassPredictions

BROKEN = -1  # the prediction where the logits are not finite
NO_CLASS = -2  # the prediction where no class reaches its threshold
_MAX_MATRIX_CLASSES, _MAX_SMALL_MATRIX_CLASSES, _PAIRS_SHOWN = 20, 10, 25


@dataclass(kw_only=True)
class SingleLabelPredictions(ClassPredictions):
    """`labels` and `predicted` are class numbers. A prediction may be `BROKEN` or `NO_CLASS`."""

    TITLES: ClassVar = {
        "accuracy": "top-1 accuracy",
        "top5_accuracy": "top-5",
        "balanced_accuracy": "balanced accuracy",
        "f1_macro": "macro F1",
        "mean_average_precision": "mean average precision",
        "roc_auc": "ROC-AUC",
        "specificity": "specificity",
    }
    PROGRESS_TITLES: ClassVar = {"accuracy": "top-1", "top5_accuracy": "top-5"}
    CURVE_TITLES: ClassVar = PROGRESS_TITLES | {"ema_accuracy": "EMA top-1"}
    SHARE_CORRECT = "accuracy"
    REPORT_WORDS: ClassVar = {
        "curve_title": "Validation accuracy",
        "mistakes_title": "Most confident mistakes",
        "mistakes": "mistakes",
        "if_broken": "they count as wrong",
        "curves": "The curves set each class against the rest, at every threshold.",
        "heatmap_subject": "the model's answer",
        "prediction_caption": "{confidence}",
        "heatmap_caption": "",
        "overconfidence": "is too sure",
        "binned_items": "images",
    }

    in_top5: np.ndarray
    # Only with thresholds: each image's highest probability, and whether that class is right.
    top_class: np.ndarray | None = None

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def is_broken(self) -> np.ndarray:
        return self.predicted == BROKEN

    @property
    def label_probability(self) -> np.ndarray:
        return np.exp(-self.losses)

    def most_disputed(self) -> np.ndarray:
        """Sorts by how much likelier the model finds another class than the label, then by loss."""
        margin = np.where(self.correct, -1, np.nan_to_num(self.confidence - self.label_probability))
        return np.lexsort((-self.losses, -margin))

    def explained_logit(self, row: int) -> int:
        return int((self.predicted if self.predicted[row] >= 0 else self.labels)[row])

    def class_masks(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        return self.labels == label, self.predicted == label

    def summary(self) -> dict[str, Any]:
        return {
            "accuracy": float(self.correct.mean()),
            "top5_accuracy": float(self.in_top5.mean()),
            "balanced_accuracy": self.balanced_accuracy,
            **self.common_metrics(),
        }

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that occur."""
        counts = self.class_counts()
        return float(counts.recall[counts.support > 0].mean())

    def class_counts(self) -> Counts:
        size = int(max(self.labels.max(), self.predicted.max())) + 1
        columns = (self.labels, self.predicted[self.predicted >= 0], self.labels[self.correct])
        return Counts(*(np.bincount(column, minlength=size) for column in columns))

    def against_chance(self) -> tuple[str, float, float]:
        return "balanced accuracy", self.balanced_accuracy, 1 / len(np.unique(self.labels))

    def calibration_bins(self) -> np.ndarray:
        pair = (self.confidence, self.correct) if self.top_class is None else self.top_class.T
        return bin_sums(*(column[None] for column in pair))[0]

    def confusions(self) -> list[tuple[int, int, int]]:
        """Returns each (label, prediction, count) that occurs, the most frequent first."""
        pairs = np.stack([self.labels, self.predicted], 1)
        pairs, counts = np.unique(pairs, axis=0, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return [(a, b, n) for (a, b), n in zip(pairs[order].tolist(), counts[order].tolist())]

    def report_titles(self) -> dict[str, str]:
        has_top5 = len(self.classes or self.per_class) > 5
        return {k: title for k, title in self.TITLES.items() if has_top5 or k != "top5_accuracy"}

    def report_sections(self) -> dict[str, dict[str, Any]]:
        """Adds the most confused pairs, and a confusion matrix unless there are many classes."""
        counts = {(label, predicted): count for label, predicted, count in self.confusions()}
        support = np.bincount(self.labels)
        wrong = [pair for pair in counts if pair[0] != pair[1]][:_PAIRS_SHOWN]
        pairs = [
            (*map(self.name, pair), counts[pair], counts[pair] / support[pair[0]]) for pair in wrong
        ]
        columns, matrix = sorted({label for pair in counts for label in pair}), None

        def cells(label: int) -> list[tuple[int, float, bool]]:
            row = {column: counts.get((label, column), 0) for column in columns}
            return [(n, n / support[label], column == label) for column, n in row.items()]

        if len(columns) <= _MAX_MATRIX_CLASSES:
            matrix = {
                "columns": list(map(self.name, columns)),
                "rows": [(self.name(n), cells(n)) for n in np.flatnonzero(support).tolist()],
                "is_small": len(columns) <= _MAX_SMALL_MATRIX_CLASSES,  # it fits on a phone
            }
        return super().report_sections() | {"confusion.html": {"matrix": matrix, "pairs": pairs}}

    def name(self, label: int) -> str:
        return "no class" if label == NO_CLASS else super().name(label)

    def cell(self, label: Any) -> str:
        return "" if label == NO_CLASS else self.name(label)
