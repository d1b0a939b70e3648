"""What `eval.json` says beyond accuracy. Nothing here takes classes x classes of memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from classifiers.evaluation.predictions import Scored
    from classifiers.evaluation.ranking import Ranking

CALIBRATION_BINS = 15
_MEANS = {
    "f1_macro": "f1",
    "mean_average_precision": "average_precision",
    "roc_auc": "roc_auc",
    "specificity": "specificity",
}


def wilson_interval(hits: int, count: int) -> list[float]:
    """95%. Unlike the normal approximation, it holds for few images and near 100%."""
    from scipy.stats import binomtest  # slow to import, and only final scores need it

    return [float(end) for end in binomtest(hits, count).proportion_ci(method="wilson")]


def class_table(
    name: Callable[[int], str], counts: list[np.ndarray], total: int, rankings: dict[int, Ranking]
) -> dict[str, dict[str, Any]]:
    """From each class's images, predictions and hits; for those that occur or are predicted.

    As in scikit-learn, a precision or recall of 0 / 0 counts as 0. Another undefined score is None.
    """
    return {
        name(label): {
            "precision": hits / max(predicted, 1),
            "recall": hits / max(support, 1),
            "f1": 2 * hits / (support + predicted),
            "specificity": 1 - (predicted - hits) / (total - support) if support < total else None,
            "roc_auc": rankings[label].roc_auc if label in rankings else None,
            "average_precision": rankings[label].average_precision if label in rankings else None,
            "support": support,
            "predicted": predicted,
        }
        for label, (support, predicted, hits) in enumerate(zip(*(c.tolist() for c in counts)))
        if support or predicted
    }


def class_means(table: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Each over the classes for which it is defined, and NaN if there are none."""

    def mean(key: str) -> float:
        values = [row[key] for row in table.values() if row[key] is not None]
        return sum(values) / len(values) if values else math.nan

    return {name: mean(key) for name, key in _MEANS.items()}


def bin_sums(probabilities: np.ndarray, came_true: np.ndarray) -> np.ndarray:
    """Rows x equal-width bins x 3: the sum of probabilities, those that came true, and all."""
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], probabilities)
    bins += CALIBRATION_BINS * np.arange(len(bins))[:, None]
    sums = [
        np.bincount(bins.ravel(), weights, len(bins) * CALIBRATION_BINS)
        for weights in (probabilities.ravel(), came_true.ravel(), None)
    ]
    return np.stack(sums, 1).reshape(len(bins), CALIBRATION_BINS, 3)


def reliability(found: Scored) -> list[tuple[float, float, int]]:
    """The mean confidence, the accuracy and the size of each bin that is not empty."""
    sums = found.calibration_bins().tolist()
    return [(claimed / size, hits / size, int(size)) for claimed, hits, size in sums if size]


def confusions(found: Scored) -> list[tuple[int, int, int]]:
    """The label, the prediction and the count of each pair that occurs, commonest first."""
    pairs, counts = np.unique(
        np.stack([found.labels, found.predicted], 1), axis=0, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")
    return [(a, b, n) for (a, b), n in zip(pairs[order].tolist(), counts[order].tolist())]


def details(found: Scored) -> dict[str, Any]:
    confidence, accuracy, sizes = np.array(reliability(found)).T
    return {
        f"{found.SHARE_CORRECT}_ci95": wilson_interval(int(found.correct.sum()), len(found)),
        "calibration_error": float(np.average(abs(confidence - accuracy), weights=sizes)),
        "unreadable": found.unreadable,
        "per_class": found.per_class,
    }
