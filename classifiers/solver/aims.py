"""Finds a threshold for one class at which a target precision or recall holds on new images.

Every test here is an exact binomial test. `risk` is the probability that a test accepts a threshold
that misses the target. docs/calibration.md states the guarantee and its assumptions.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from classifiers.tasks.metrics import Counts
from classifiers.utils.errors import require

RISK = 0.1  # the accepted probability that any of a model's thresholds misses its aim


@dataclass(frozen=True)
class Aim:
    """A target for thresholds: the best `f1`, or a `precision` or `recall` of at least `level`."""

    score: str
    level: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Aim":
        """Parses text such as `f1`, `precision=0.95` or `recall=90%`."""
        score, _, number = text.lower().replace(" ", "").partition("=")
        try:
            level = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            level = math.nan
        is_level = score in ("precision", "recall") and 0 < level <= 1
        require(
            is_level or (score, number) == ("f1", ""),
            f"The aim must be f1, or such as precision=0.95 or recall=0.9; not {text!r}.",
        )
        return cls(score, level if is_level else None)

    def __str__(self) -> str:
        return self.score if self.level is None else f"{self.score}={self.level:g}"


@dataclass(frozen=True)
class Curve:
    """One class's precision-recall curve, as counts at each threshold from high to low.

    Attributes:
        predicted: the number of images at or above each threshold.
        hits: how many of those belong to the class (true positives).
        positives: the total number of images that belong to the class.
        size: the total number of images.
    """

    thresholds: np.ndarray
    predicted: np.ndarray
    hits: np.ndarray
    positives: float
    size: float

    @classmethod
    def of(cls, probabilities: np.ndarray, truth: np.ndarray, floor: float = 0.0) -> "Curve":
        """Builds the curve. Thresholds lie midway between probabilities, and not below `floor`."""
        values, positions = np.unique(probabilities, return_inverse=True)
        hits, predicted = (np.bincount(positions, w)[::-1].cumsum() for w in (truth, None))
        values = values[::-1]
        below = np.append(values[1:], values.dtype.type(0)).clip(min=floor)
        middle = (below + values) / 2
        thresholds = np.where(middle > below, middle, values)
        kept = values > floor if floor else slice(None)
        return cls(thresholds[kept], predicted[kept], hits[kept], float(truth.sum()), len(truth))

    def times(self, factor: float) -> "Curve":
        """Returns the counts that `factor` times as many similar images would give."""
        predicted, hits = self.predicted * factor, self.hits * factor
        return Curve(self.thresholds, predicted, hits, self.positives * factor, self.size * factor)


def best_f1(curve: Curve) -> int:
    """Returns the position on the curve with the best F1. Ties go to the highest threshold."""
    return int(Counts(curve.positives, curve.predicted, curve.hits).f1.argmax())


def confirm_recall(curve: Curve, level: float, risk: float) -> int | None:
    """Returns the position of the highest threshold with a confirmed recall, or None.

    Recall can only grow as the threshold falls. This is therefore a one-sided tolerance limit on an
    order statistic of the class's images, and needs no correction for multiple tests.
    """
    confirmed = np.flatnonzero(_p_values(curve.hits, curve.positives, level) <= risk)
    return int(confirmed[0]) if len(confirmed) else None


def confirm_precision(curve: Curve, level: float, risk: float, class_size: float) -> int | None:
    """Returns the position with the best recall among those with a confirmed precision, or None.

    This is fixed-sequence testing from several starting points, as in Angelopoulos et al., "Learn
    then Test". From each start, the threshold is lowered until a test fails. The first start has
    the fewest predictions that could pass. Each further start has twice as many, so that a few
    confident mistakes do not end the search. The risk is divided among the starts.

    Args:
        class_size: about how many predictions to expect, which sets the number of starts. It must
            not depend on the labels.
    """
    doublings = math.log2(max(class_size / fewest_trials(level, risk), 1))
    num_starts = 1 + int(doublings)
    risk /= num_starts
    passes = _p_values(curve.hits, curve.predicted, level) <= risk
    starts = np.searchsorted(
        curve.predicted, fewest_trials(level, risk) * 2 ** np.arange(num_starts)
    )
    for start in starts.clip(max=len(passes) - 1)[::-1] if len(passes) else ():
        if passes[start]:
            end = start + int(np.append(passes[start:], False).argmin())
            return start + int(curve.hits[start:end].argmax())
    return None


def fewest_trials(level: float, risk: float) -> int:
    """Returns how many predictions, all correct, it takes to confirm a rate of `level`."""
    return math.ceil(math.log(risk) / math.log(level))


def _p_values(hits: np.ndarray, trials: np.ndarray | float, level: float) -> np.ndarray:
    """Returns the probability of at least this many hits if the true rate were only `level`."""
    return np.where(hits > 0, betainc(np.maximum(hits, 1), trials - hits + 1, level), 1.0)
