"""The results of a column of 0s and 1s, as one of a model's several outputs."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from classifiers.tasks.predictions.classes import ClassPredictions
from classifiers.tasks.predictions.multi_label import MultiLabelPredictions


@dataclass(kw_only=True)
class YesNoPredictions(MultiLabelPredictions):
    """Multi-label results with a single class, under the usual names for a binary classifier."""

    TITLES: ClassVar = {
        "roc_auc": "ROC-AUC",
        "accuracy": "accuracy",
        "average_precision": "average precision",
        "f1": "F1",
        "precision": "precision",
        "recall": "recall",
        "specificity": "specificity",
    }
    COMPARED_TITLES: ClassVar = {}
    SHARE_CORRECT = "accuracy"
    REPORT_WORDS: ClassVar = MultiLabelPredictions.REPORT_WORDS | {
        "heatmap_subject": "the answer 1",
        "prediction_caption": "{confidence}",
        "heatmap_caption": "",
        "curves": "The curves cover every threshold.",
        "overconfidence": "overrates the answer 1",
        "binned_items": "images",
    }

    parse_cell = staticmethod(ClassPredictions.parse_cell)
    classes_judged = staticmethod(ClassPredictions.classes_judged)

    def summary(self) -> dict[str, Any]:
        common, counts = self.common_metrics(), self.class_counts().total()
        negatives, false_alarms = len(self) - counts.support, counts.predicted - counts.hits
        return {
            "accuracy": float(self.correct.mean()),
            "roc_auc": common["roc_auc"],
            "average_precision": common["mean_average_precision"],
            **{name: float(getattr(counts, name)) for name in ("f1", "precision", "recall")},
            "specificity": float(1 - false_alarms / negatives) if negatives else math.nan,
            **{name: common[name] for name in ("loss", "num_images", "num_unreadable")},
        }

    def details(self) -> dict[str, Any]:
        details = {key: value for key, value in super().details().items() if key != "per_class"}
        return details | {"support": int(self.labels.sum())}

    def against_chance(self) -> tuple[str, float, float]:
        return "average precision", *super().against_chance()[1:]

    def report_sections(self) -> dict[str, dict[str, Any]]:
        table = np.bincount(2 * self.labels[:, 0] + self.predicted[:, 0], minlength=4).reshape(2, 2)
        rows = [
            (str(label), [(n, n / sum(row), answer == label) for answer, n in enumerate(row)])
            for label, row in enumerate(table.tolist())
            if any(row)
        ]
        matrix = {"columns": ["0", "1"], "rows": rows, "is_small": True}
        return {"confusion.html": {"matrix": matrix, "pairs": []}}

    def cell(self, label: np.ndarray) -> str:
        return str(int(label[0]))
