"""The report's section on whether a calibrated model reaches its stated precision or recall."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from classifiers.checkpoint import Calibration
from classifiers.reporting.mistakes import describe_mistakes
from classifiers.solver.aims import Aim
from classifiers.tasks.metrics import wilson_interval
from classifiers.tasks.predictions.classes import ClassPredictions
from classifiers.utils.errors import UserError

_IMAGES_SHOWN = 12


@dataclass(frozen=True)
class Share:
    """A proportion, with the counts that give its confidence interval."""

    hits: int
    trials: int

    @property
    def value(self) -> float | None:
        return self.hits / self.trials if self.trials else None

    @property
    def interval(self) -> list[float]:
        return wilson_interval(self.hits, self.trials) if self.trials else [0.0, 1.0]


@dataclass(frozen=True)
class OperatingPoint:
    """The scores that one class's threshold gives on the evaluated images."""

    name: str
    threshold: float
    precision: Share
    recall: Share
    false_positive_rate: Share


def describe_aim(
    predictions: ClassPredictions, calibration: Calibration | None, dataset: Any
) -> dict | None:
    """Returns the values for `aim.html`, or None for a model without thresholds."""
    limits = (calibration.thresholds if calibration else None) or ()
    thresholds = {label: limit for label, limit in enumerate(limits) if limit is not None}
    if not (calibration and calibration.aim and thresholds):
        return None
    aim = Aim(calibration.aim)
    with contextlib.suppress(UserError):  # a checkpoint may hold any text as its aim
        aim = Aim.parse(calibration.aim)

    points = []
    is_miss, is_false_alarm = np.zeros((2, len(predictions)), bool)
    for label, threshold in thresholds.items():
        truth, predicted = predictions.class_masks(label)
        is_miss |= truth & ~predicted
        is_false_alarm |= predicted & ~truth
        hits, num_predicted, size = (
            int(mask.sum()) for mask in (truth & predicted, predicted, truth)
        )
        shares = (
            Share(hits, num_predicted),
            Share(hits, size),
            Share(num_predicted - hits, predictions.num_known(label) - size),
        )
        points.append(OperatingPoint(predictions.name(label), threshold, *shares))
    score = "recall" if aim.score == "recall" else "precision"
    points.sort(key=lambda point: getattr(point, score).value or 0)

    least_likely_first = np.argsort(predictions.label_probability, kind="stable")
    galleries = {}
    for title, mask, order in (
        ("False alarms", is_false_alarm, predictions.most_disputed()),
        ("Misses", is_miss, least_likely_first),
    ):
        rows = order[mask[order]][:_IMAGES_SHOWN].tolist()
        galleries[title] = int(mask.sum()), describe_mistakes(predictions, rows, dataset)
    return {
        "text": str(aim),
        "score": score,
        "level": aim.level,
        "points": points,
        "galleries": galleries,
    }
