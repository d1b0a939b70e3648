"""The `regression` task, in which each image has one number, such as an age or a grade."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional as F

from classifiers.checkpoint.calibration import Calibration
from classifiers.checkpoint.card import REGRESSION
from classifiers.checkpoint.targets import Target
from classifiers.tasks.base import Task
from classifiers.tasks.linear_heads import Head, HeadProblem, ridge_regressions
from classifiers.tasks.predictions import Measurements
from classifiers.tasks.predictions.regression import RegressionPredictions
from classifiers.utils.errors import require

_HUBER_DELTA = 1.0  # in standard deviations. The loss grows only linearly with a larger error.


class Regression(Task):
    """One logit, which is the standardised number, with the Huber loss.

    A label is a number in the user's units.
    """

    name = REGRESSION
    description = "a number for each image"
    predictions_type = RegressionPredictions
    best_metric = "mae"

    def __init__(self, targets: Sequence[Target] = ()) -> None:
        super().__init__(targets)
        require(
            [target.task for target in self.targets] == [REGRESSION],
            "The task regression needs one column of numbers. Name it with "
            "dataloader.train.dataset.number_column, and leave model.task unset.",
        )
        self.target = self.targets[0]

    def encode(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return ((labels.reshape(len(logits), 1) - self.target.mean) / self.target.std).float()

    def losses(
        self,
        logits: torch.Tensor,
        encoded: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        terms = F.huber_loss(logits, encoded.nan_to_num(), reduction="none", delta=_HUBER_DELTA)
        return terms.masked_fill(encoded.isnan(), 0)[:, 0]

    def candidate_heads(self, problem: HeadProblem, rows: torch.Tensor | slice) -> Iterator[Head]:
        return ridge_regressions(problem, rows)

    def strata(self, soft: torch.Tensor) -> np.ndarray:
        return soft[:, 0].numpy()

    def to_units(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float() * self.target.std + self.target.mean

    def measure(
        self, logits: torch.Tensor, labels: torch.Tensor, calibration: Calibration
    ) -> Measurements:
        require(
            labels.numel() == len(logits) and labels.isfinite().all(),
            "To be scored, an image needs one finite number. Leave out the images that have none.",
        )
        columns = {
            "labels": labels.reshape(-1).to(torch.promote_types(labels.dtype, torch.float32)),
            "predicted": self.to_units(logits)[:, 0],
            "losses": self.losses(logits, self.encode(labels, logits)),
        }
        if calibration.margin is not None:
            columns["margins"] = torch.full([len(logits)], calibration.margin, dtype=torch.float64)
        return Measurements(columns, logits, torch.zeros_like(logits, dtype=torch.bool))
