"""Metrics: precision, recall, F1, ROC and precision-recall curves, calibration, and for numbers.

Nothing here builds a classes x classes matrix, which would not fit in memory for many classes.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

CALIBRATION_BINS = 15
_CLASS_MEANS = {  # each metric, and the column of `class_table` that it is the mean of
    "f1_macro": "f1",
    "mean_average_precision": "average_precision",
    "roc_auc": "roc_auc",
    "specificity": "specificity",
}


class Counts(NamedTuple):
    """The counts behind precision, recall and F1, as numbers or as arrays.

    As in scikit-learn, a score of 0 / 0 is 0.
    """

    support: Any  # images that have the class
    predicted: Any  # images that the class is predicted for
    hits: Any  # images in both groups: the true positives

    @classmethod
    def of_masks(cls, decisions: Any, truth: Any) -> "Counts":
        """Counts each class in two masks of images x classes, which are arrays or CPU tensors."""
        return cls(*(np.asarray(mask).sum(0) for mask in (truth, decisions, decisions & truth)))

    def total(self) -> "Counts":
        """Sums over the classes, which gives micro-averaged scores."""
        return Counts(*(np.sum(counts) for counts in self))

    @property
    def precision(self) -> Any:
        return _ratio(self.hits, self.predicted)

    @property
    def recall(self) -> Any:
        return _ratio(self.hits, self.support)

    @property
    def f1(self) -> Any:
        return _ratio(2 * self.hits, self.support + self.predicted)


def _ratio(part: Any, whole: Any) -> Any:
    return part / np.where(whole == 0, 1, whole)


class Ranking(NamedTuple):
    """How the score of one class orders all images, which gives its exact curves.

    The arrays have an entry for each distinct score among the images that have the class, from
    the highest score to the lowest.
    """

    hits: np.ndarray  # images of the class with that score or a higher one
    at_or_above: np.ndarray  # all images with that score or a higher one
    above: np.ndarray  # all images with a higher score
    num_images: int

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.hits, prepend=0) @ (self.hits / self.at_or_above) / self.hits[-1])

    @property
    def roc_auc(self) -> float | None:
        if not (points := self.roc_curve()).size:
            return None
        x, y = points.T
        return float(np.diff(x) @ (y[1:] + y[:-1]) / 2)

    def roc_curve(self) -> np.ndarray:
        """Returns (false positive rate, true positive rate) pairs; none without negative images."""
        if not (negatives := self.num_images - self.hits[-1]):
            return np.empty((0, 2))
        before = np.r_[0, self.hits[:-1]]
        corners = np.stack(
            [self.above - before, before, self.at_or_above - self.hits, self.hits], 1
        )
        return np.vstack([(0, 0), corners.reshape(-1, 2) / (negatives, self.hits[-1]), (1, 1)])

    def precision_recall_curve(self) -> np.ndarray:
        """Returns the (recall, precision) corners of a step curve of area `average_precision`."""
        recall, precision = self.hits / self.hits[-1], self.hits / self.at_or_above
        return np.stack([np.r_[0, recall[:-1]], precision, recall, precision], 1).reshape(-1, 2)


def wilson_interval(hits: int, count: int) -> list[float]:
    """The 95% confidence interval of a proportion. It holds for few images and near 100% too."""
    z = NormalDist().inv_cdf(0.975)  # importing scipy.stats for this would take a second
    centre = (hits + z**2 / 2) / (count + z**2)
    margin = z * math.sqrt(hits * (count - hits) / count + z**2 / 4) / (count + z**2)
    return [centre - margin if hits else 0.0, centre + margin if hits < count else 1.0]


def class_table(
    class_name: Callable[[int], str],
    counts: Counts,
    num_known: Callable[[int], int],
    rankings: dict[int, Ranking],
) -> dict[str, dict[str, Any]]:
    """Returns the scores of each class that occurs or is predicted. An undefined score is None."""
    columns = (column.tolist() for column in (*counts, counts.precision, counts.recall, counts.f1))
    return {
        class_name(label): {
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "specificity": (
                1 - (predicted - hits) / others if (others := num_known(label) - support) else None
            ),
            "roc_auc": rankings[label].roc_auc if label in rankings else None,
            "average_precision": rankings[label].average_precision if label in rankings else None,
            "support": support,
            "predicted": predicted,
        }
        for label, (support, predicted, hits, precision, recall, f1) in enumerate(zip(*columns))
        if support or predicted
    }


def class_means(table: dict[str, dict[str, Any]]) -> dict[str, float]:
    """Averages each score over the classes for which it is defined. With none, the mean is NaN."""

    def mean(column: str) -> float:
        values = [row[column] for row in table.values() if row[column] is not None]
        return sum(values) / len(values) if values else math.nan

    return {name: mean(column) for name, column in _CLASS_MEANS.items()}


def bin_sums(
    probabilities: np.ndarray, came_true: np.ndarray, is_known: np.ndarray | None = None
) -> np.ndarray:
    """Sorts each row's probabilities into bins of equal width, for a reliability diagram.

    Returns an array of rows x bins x 3. The three numbers are the sum of the bin's probabilities,
    how many of them came true, and how many there are. With `is_known`, only the marked ones count.
    """
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], probabilities)
    bins += CALIBRATION_BINS * np.arange(len(bins))[:, None]
    kept = slice(None) if is_known is None else is_known
    sums = [
        np.bincount(bins[kept].ravel(), weights, len(bins) * CALIBRATION_BINS)
        for weights in (probabilities[kept].ravel(), came_true[kept].ravel(), None)
    ]
    return np.stack(sums, 1).reshape(len(bins), CALIBRATION_BINS, 3)


def r2(labels: np.ndarray, predicted: np.ndarray) -> float:
    """The share of the labels' variance that is explained. It is NaN if all labels are equal."""
    if not np.ptp(labels):
        return math.nan
    return float(1 - np.square(predicted - labels).mean() / labels.var())


def spearman(labels: np.ndarray, predicted: np.ndarray) -> float:
    """The correlation of the ranks. It is NaN if all labels or all predictions are equal."""
    from scipy.stats import spearmanr

    varies = np.ptp(labels) > 0 and np.ptp(predicted) > 0
    return float(spearmanr(labels, predicted).statistic) if varies else math.nan


def quadratic_kappa(labels: np.ndarray, grades: np.ndarray) -> float:
    """Cohen's kappa, where a disagreement weighs the square of the difference in value."""
    by_chance = labels.var() + grades.var() + (labels.mean() - grades.mean()) ** 2
    return float(1 - np.square(labels - grades).mean() / by_chance) if by_chance else math.nan


def mean_interval(values: np.ndarray) -> list[float]:
    """Student's 95% confidence interval of the mean. Both ends are NaN if it is undefined."""
    if (count := len(values)) < 2 or not np.isfinite(values).all():
        return [math.nan, math.nan]
    margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count)
    return [float(values.mean() - margin), float(values.mean() + margin)]


def format_number(value: float) -> str:
    """Formats a metric that is not a share, with at least four significant digits."""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4g}"


def format_selected(value: float) -> str:
    """Formats the metric that selects the best weights, which may be a share or in any unit."""
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 or not value else format_number(value)
