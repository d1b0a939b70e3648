"""Fits a temperature and per-class thresholds to the logits of labelled images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from classifiers.checkpoint import Calibration
from classifiers.solver.aims import Aim
from classifiers.solver.evidence import Evidence
from classifiers.solver.heads import FOLDS, deal_folds
from classifiers.tasks import Classification
from classifiers.utils.errors import require

_TEMPERATURES = (0.05, 100.0)


@dataclass(frozen=True)
class Calibrator:
    """Fits a `Calibration`. It is for one output that has classes.

    The methods take `truth` as images x classes: a mask, or 0s and 1s with NaN where unknown.

    Attributes:
        classes: the classes that get a threshold for the `aim`.
        num_others: the number of thresholds in the model's other outputs.
    """

    task: Classification
    aim: Aim | None = None
    classes: Sequence[int] = ()
    num_others: int = 0

    def fit(
        self, logits: torch.Tensor, truth: torch.Tensor, groups: np.ndarray | None = None
    ) -> Calibration:
        """Fits the temperature and the thresholds.

        A class gets no threshold if it is in none of the images or in all of them, or if the images
        cannot confirm the aim for it.
        """
        temperature = self._temperature(logits, truth.float())
        if not self.aim:
            return Calibration(temperature)
        evidence = self.evidence(logits / temperature, truth, groups)
        thresholds: list[float | None] = [None] * logits.shape[1]
        for label in self.classes:
            if (truth[:, label] == 1).any() and (truth[:, label] == 0).any():
                thresholds[label] = evidence.threshold(label, self.aim)
        return Calibration(temperature, thresholds, str(self.aim))

    def evidence(
        self, logits: torch.Tensor, truth: torch.Tensor, groups: np.ndarray | None
    ) -> Evidence:
        """Builds the `Evidence` from logits that are already divided by the temperature."""
        probabilities = self.task.probabilities(logits).numpy()
        sizes = len(self.classes), self.num_others
        return Evidence(probabilities, truth.numpy(), groups, self.task, *sizes)

    def _temperature(self, logits: torch.Tensor, targets: torch.Tensor) -> float:
        """Finds the temperature with the lowest loss.

        The targets are smoothed as in Platt scaling. Otherwise the temperature would fall to 0 when
        every prediction is correct.
        """
        from scipy.optimize import minimize_scalar

        smoothing = 1 / (len(logits) + 2)

        def loss(logarithm: float) -> float:
            losses = self.task.losses(logits / math.exp(logarithm), targets, None, smoothing)
            return float(losses.double().mean())

        optimum = minimize_scalar(loss, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3})
        return round(math.exp(optimum.x), 4)

    def cross_validate(
        self, logits: torch.Tensor, truth: torch.Tensor, groups: np.ndarray | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each image's logits and decisions under a calibration fitted without it."""
        is_true = truth == 1
        rarest = (is_true / is_true.sum(0).clamp(min=1)).argmax(1)
        folds = torch.from_numpy(deal_folds(rarest.numpy(), groups))
        require(folds.any(), "Calibration needs images of more than one group.")
        calibrated, decisions = torch.empty_like(logits), torch.empty_like(is_true)
        for is_held_out in filter(torch.any, (folds == fold for fold in range(FOLDS))):
            fitted = self.fit(logits[~is_held_out], truth[~is_held_out])
            calibrated[is_held_out] = logits[is_held_out] / fitted.temperature
            probabilities = self.task.probabilities(calibrated[is_held_out])
            decisions[is_held_out] = self.task.decisions(probabilities, fitted.thresholds)
        return calibrated, decisions
