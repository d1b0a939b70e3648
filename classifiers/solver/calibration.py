"""A temperature and thresholds, from the logits of labelled images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from classifiers.checkpoint import Calibration
from classifiers.errors import require
from classifiers.modeling.tasks import Task
from classifiers.solver.heads import FOLDS, deal_folds

_TEMPERATURES = (0.05, 100.0)


@dataclass(frozen=True)
class Aim:
    """The best `f1`, or at least `level` of `precision` or of `recall`."""

    score: str
    level: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Aim":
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

    def threshold(self, probabilities: np.ndarray, truth: np.ndarray) -> float | None:
        """For one class. Where no threshold gives the precision, the one that comes nearest."""
        if truth.all() or not truth.any():
            return None
        values, positions = np.unique(probabilities, return_inverse=True)
        hits, claims = (np.bincount(positions, w)[::-1].cumsum()[::-1] for w in (truth, None))
        if self.level is None:
            merit = hits / (claims + truth.sum())
        elif self.score == "recall":
            merit = np.where(hits / truth.sum() >= self.level, hits / claims, -1)
        else:
            merit = np.where(hits / claims >= self.level, 1 + hits, hits / claims)
        at = len(merit) - 1 - int(merit[::-1].argmax())  # of equals, the one that claims least
        below = values[at - 1] if at else values.dtype.type(0)
        middle = (below + values[at]) / 2  # new images fall on both sides of the two
        return float(middle if middle > below else values[at])


@dataclass(frozen=True)
class Calibrator:
    """`classes` are those that get a threshold for the `aim`."""

    task: Task
    aim: Aim | None = None
    classes: Sequence[int] = ()

    def fit(self, logits: torch.Tensor, truth: torch.Tensor) -> Calibration:
        """`truth` is a mask, images x classes."""
        temperature = self._temperature(logits, truth.float())
        if not self.aim:
            return Calibration(temperature)
        probabilities = self.task.probabilities(logits / temperature).numpy()
        thresholds: list[float | None] = [None] * logits.shape[1]
        for label in self.classes:
            thresholds[label] = self.aim.threshold(probabilities[:, label], truth[:, label].numpy())
        return Calibration(temperature, thresholds, str(self.aim))

    def _temperature(self, logits: torch.Tensor, targets: torch.Tensor) -> float:
        """With Platt's smoothing, without which it would fall to 0 where all is right."""
        from scipy.optimize import minimize_scalar

        smoothing = 1 / (len(logits) + 2)

        def loss(logarithm: float) -> float:
            losses = self.task.losses(logits / math.exp(logarithm), targets, None, smoothing)
            return float(losses.double().mean())

        found = minimize_scalar(loss, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3})
        return round(math.exp(found.x), 4)

    def cross_validate(
        self, logits: torch.Tensor, truth: torch.Tensor, groups: np.ndarray | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each image's logits and decisions, by a calibration that was fitted without it."""
        rarest = (truth / truth.sum(0).clamp(min=1)).argmax(1)
        folds = torch.from_numpy(deal_folds(rarest.numpy(), groups))
        require(folds.any(), "Calibration needs images of more than one group.")
        calibrated, decisions = torch.empty_like(logits), torch.empty_like(truth)
        for held in filter(torch.any, (folds == fold for fold in range(FOLDS))):
            fitted = self.fit(logits[~held], truth[~held])
            calibrated[held] = logits[held] / fitted.temperature
            probabilities = self.task.probabilities(calibrated[held])
            decisions[held] = self.task.decisions(probabilities, fitted.thresholds)
        return calibrated, decisions
