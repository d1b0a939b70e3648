"""What `eval.json` says beyond accuracy. Nothing here takes classes x classes of memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from classifiers.evaluation.predictions import Scored

CALIBRATION_BINS = 15


def wilson_interval(hits: int, count: int) -> list[float]:
    """95%. Unlike the normal approximation, it holds for few images and near 100%."""
    from scipy.stats import binomtest  # slow to import, and only final scores need it

    return [float(end) for end in binomtest(hits, count).proportion_ci(method="wilson")]


def class_table(name: Callable[[int], str], *columns: np.ndarray) -> dict[str, dict[str, Any]]:
    """From each class's images, predictions and hits; for those that occur or are predicted.

    As in scikit-learn, 0 / 0 counts as 0.
    """
    counts = zip(*(column.tolist() for column in columns))
    return {
        name(label): {
            "precision": hits / max(predicted, 1),
            "recall": hits / max(support, 1),
            "f1": 2 * hits / (support + predicted),
            "support": support,
            "predicted": predicted,
        }
        for label, (support, predicted, hits) in enumerate(counts)
        if support or predicted
    }


def average_precision(truth: np.ndarray, scores: np.ndarray) -> float | None:
    """The mean, over the true images, of the precision at their score. None if there are none."""
    scores = np.nan_to_num(scores, nan=-np.inf)
    if not len(true := np.sort(scores[truth])):
        return None
    hits, claims = (len(s) - np.searchsorted(s, true) for s in (true, np.sort(scores)))
    return float((hits / claims).mean())


def reliability(found: Scored) -> list[tuple[float, float, int]]:
    """The mean confidence, the accuracy and the size of each equal-width bin that is not empty."""
    confidence, correct = found.calibration_pairs()
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], confidence)
    sums = zip(*(np.bincount(bins, weights).tolist() for weights in (confidence, correct, None)))
    return [(claimed / size, hits / size, size) for claimed, hits, size in sums if size]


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
