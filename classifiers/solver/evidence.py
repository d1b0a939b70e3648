"""Tests which thresholds a labelled dataset supports, and estimates how much data is needed."""

import numpy as np
from scipy.special import bdtr

from classifiers.solver.aims import RISK, Aim, Curve, best_f1, confirm_precision, confirm_recall
from classifiers.tasks import Classification

_FACTORS = 1.1 ** np.arange(1, 100)  # multiples of the dataset's size to try, up to about 12,000
_USEFUL_RECALL = 0.1  # thresholds with a lower recall are too noisy for estimates


def one_of_each_group(rows: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns the first of `rows` in each group. Without `groups`, each image is its own."""
    return rows[np.unique(rows if groups is None else groups[rows], return_index=True)[1]]


class Evidence:
    """Runs statistical tests on predicted probabilities and true labels, both images x classes.

    The tests assume independent images. Images of one group are not independent, so only one random
    image of each group is counted. A label that is NaN is unknown, and is left out.

    Args:
        num_thresholds: how many of these classes get a threshold.
        num_others: the number of thresholds in the model's other outputs, which share the risk.

    Attributes:
        size: the number of independent images.
        risk: the part of `RISK` that each threshold gets, so that all of them hold together.
    """

    def __init__(
        self,
        probabilities: np.ndarray,
        truth: np.ndarray,
        groups: np.ndarray | None,
        task: Classification,
        num_thresholds: int,
        num_others: int = 0,
    ) -> None:
        self.probabilities, self.truth = probabilities, truth == 1
        self._is_known, self._groups = ~np.isnan(truth), groups
        self._shuffled = np.random.default_rng(0).permutation(len(truth))
        self.size = len(one_of_each_group(self._shuffled, groups))
        self.risk = RISK / (num_thresholds + num_others)
        self._outcomes = task.outcomes_per_decision(truth.shape[1])
        self._floor = task.lowest_threshold(num_thresholds)

    def _rows(self, label: int, score: str) -> np.ndarray:
        """Returns the images to count. For recall, each group that has the class gives one."""
        counts = self._is_known if score == "precision" else self.truth
        return one_of_each_group(self._shuffled[counts[self._shuffled, label]], self._groups)

    def _curve(self, label: int, score: str) -> Curve:
        rows = self._rows(label, score)
        return Curve.of(self.probabilities[rows, label], self.truth[rows, label], self._floor)

    def _confirm(self, curve: Curve, score: str, level: float, factor: float = 1) -> int | None:
        if score == "recall":
            return confirm_recall(curve.times(factor), level, self.risk)
        class_size = curve.size / self._outcomes * factor
        return confirm_precision(curve.times(factor), level, self.risk, class_size)

    def threshold(self, label: int, aim: Aim) -> float | None:
        """Returns the class's threshold, or None if the images cannot confirm the aim for it."""
        column, is_known = self.probabilities[:, label], self._is_known[:, label]
        if aim.level is None:
            curve = Curve.of(column[is_known], self.truth[is_known, label])
            return float(curve.thresholds[best_f1(curve)])
        curve = self._curve(label, aim.score)
        if (position := self._confirm(curve, aim.score, aim.level)) is None:
            return None
        if aim.score == "precision":
            return float(curve.thresholds[position])
        # Any threshold up to the lowest probability that must be accepted gives this recall. Choose
        # one just below it, for the best precision.
        lowest_accepted = column[self._rows(label, "recall")]
        lowest_accepted = lowest_accepted[lowest_accepted >= curve.thresholds[position]].min()
        return float((lowest_accepted + column[column < lowest_accepted].max(initial=0)) / 2)

    def counts(self, label: int, threshold: float, score: str) -> tuple[int, int]:
        """Returns the numerator and the denominator of the class's `precision` or `recall`."""
        rows = self._rows(label, score)
        predicted, truth = self.probabilities[rows, label] >= threshold, self.truth[rows, label]
        return int((predicted & truth).sum()), int(
            predicted.sum() if score == "precision" else len(rows)
        )

    def highest_level(self, label: int, aim: Aim) -> float | None:
        """Returns the highest level below the aim, in whole percent, that these images confirm."""
        curve = self._curve(label, aim.score)
        levels = (n / 100 for n in range(99, 0, -1) if n / 100 < (aim.level or 1))
        return next((n for n in levels if self._confirm(curve, aim.score, n) is not None), None)

    def best_precision(self, label: int) -> float:
        """Returns the best precision on these images among thresholds with a useful recall."""
        curve = self._curve(label, "precision")
        is_useful = curve.hits >= _USEFUL_RECALL * curve.positives
        return float((curve.hits / curve.predicted)[is_useful].max(initial=0))

    def rules_out_precision(self, label: int, level: float) -> bool:
        """Returns whether every threshold with a useful recall is significantly below `level`."""
        curve = self._curve(label, "precision")
        is_useful = curve.hits >= _USEFUL_RECALL * curve.positives
        chances = bdtr(curve.hits, curve.predicted.astype(int), level)[is_useful]
        return bool(len(chances) and chances.max() < RISK)

    def size_needed(self, label: int, aim: Aim) -> float | None:
        """Estimates how many independent images would confirm the aim, or None if no number would.

        It assumes that the model does as well on further images as on these.
        """
        curve, level = self._curve(label, aim.score), aim.level or 1
        if aim.score == "precision" and self.best_precision(label) <= level:
            return None

        def suffices(factor: float) -> bool:
            position = self._confirm(curve, aim.score, level, factor)
            return position is not None and curve.hits[position] >= _USEFUL_RECALL * curve.positives

        return next((self.size * factor for factor in _FACTORS if suffices(factor)), None)
