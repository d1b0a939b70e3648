"""What `eval.json` says beyond accuracy. Nothing here takes classes x classes of memory."""

from typing import Any

import numpy as np

from classifiers.evaluation.predictions import Predictions

CALIBRATION_BINS = 15


def wilson_interval(hits: int, count: int) -> list[float]:
    """95%. Unlike the normal approximation, it holds for few images and near 100%."""
    from scipy.stats import binomtest  # slow to import, and only final scores need it

    return [float(end) for end in binomtest(hits, count).proportion_ci(method="wilson")]


def per_class(found: Predictions) -> dict[str, dict[str, Any]]:
    """For each class that occurs or is predicted. As in scikit-learn, 0 / 0 counts as 0."""
    size = int(max(found.labels.max(), found.predicted.max())) + 1
    columns = (found.labels, found.predicted[found.predicted >= 0], found.labels[found.correct])
    counts = zip(*(np.bincount(column, minlength=size).tolist() for column in columns))
    return {
        found.name(label): {
            "precision": hits / max(predicted, 1),
            "recall": hits / max(support, 1),
            "f1": 2 * hits / (support + predicted),
            "support": support,
            "predicted": predicted,
        }
        for label, (support, predicted, hits) in enumerate(counts)
        if support or predicted
    }


def reliability(found: Predictions) -> list[tuple[float, float, int]]:
    """The mean confidence, the accuracy and the size of each equal-width bin that is not empty."""
    edges = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]
    bins = np.searchsorted(edges, found.confidence)
    masks = (bins == number for number in np.unique(bins))
    return [
        (float(found.confidence[m].mean(dtype=float)), float(found.correct[m].mean()), int(m.sum()))
        for m in masks
    ]


def confusions(found: Predictions) -> list[tuple[int, int, int]]:
    """The label, the prediction and the count of each pair that occurs, commonest first."""
    pairs, counts = np.unique(
        np.stack([found.labels, found.predicted], 1), axis=0, return_counts=True
    )
    order = np.argsort(-counts, kind="stable")
    return [(a, b, n) for (a, b), n in zip(pairs[order].tolist(), counts[order].tolist())]


def details(found: Predictions) -> dict[str, Any]:
    gaps = [abs(confidence - accuracy) * size for confidence, accuracy, size in reliability(found)]
    return {
        "accuracy_ci95": wilson_interval(int(found.correct.sum()), len(found)),
        "calibration_error": sum(gaps) / len(found),
        "unreadable": found.unreadable,
        "per_class": per_class(found),
    }
