"""The `multi_output` task, which predicts any mix of classes, 0/1 columns and numbers."""

import math
from collections.abc import Sequence

import torch

from classifiers.checkpoint.calibration import Calibration
from classifiers.checkpoint.card import MULTI_OUTPUT
from classifiers.checkpoint.targets import Target
from classifiers.tasks.base import Part, Task
from classifiers.tasks.multi_label import MultiLabel
from classifiers.tasks.predictions import Measurements
from classifiers.tasks.predictions.multi_output import MultiOutputPredictions
from classifiers.tasks.regression import Regression
from classifiers.tasks.single_label import SingleLabel
from classifiers.utils.errors import require

_PART_TASKS: dict[str, type[Task]] = {
    task.name: task for task in (SingleLabel, MultiLabel, Regression)
}
_NUMBER_GUESS_LOSS = 0.42  # the mean Huber loss of predicting 0 for a standard normal number


class MultiOutput(Task):
    """A task of its own for each target, on consecutive logits of one head.

    A label is a row with a number for each target: a class number, a 0 or 1, or a value. The loss
    is the mean of the outputs' losses, each divided by the loss of a blind guess. So an output
    weighs the same whatever its units or its number of classes.
    """

    name = MULTI_OUTPUT
    description = "several outputs"
    predictions_type = MultiOutputPredictions
    best_metric = "mean_skill"

    def __init__(self, targets: Sequence[Target] = ()) -> None:
        super().__init__(targets)
        require(
            self.targets,
            "The task multi_output needs the columns to predict. Name them with "
            "dataloader.train.dataset.label_column and .number_column, and leave model.task unset.",
        )
        self._parts, start = [], 0
        for column, target in enumerate(self.targets):
            logits = slice(start, start := start + len(target.logit_names))
            self._parts.append(
                Part(target.name, _PART_TASKS[target.task]([target]), logits, column)
            )

    @property
    def parts(self) -> list[Part]:
        return self._parts

    def encode(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Returns a value for each logit, with NaN for all those of an unknown label."""
        require(
            labels.shape == (len(logits), len(self.targets)),
            f"Each image needs {len(self.targets)} labels, one for each output, but the labels of "
            f"{len(logits)} images have the shape {tuple(labels.shape)}.",
        )
        columns = []
        for part, target in zip(self.parts, self.targets):
            own_labels = part.labels_in(labels)
            if target.classes:
                numbers = torch.arange(len(target.classes), device=labels.device)
                soft = (own_labels == numbers).float().masked_fill(own_labels.isnan(), torch.nan)
            else:
                soft = part.task.encode(own_labels, logits[:, part.logits])
            columns.append(soft)
        return torch.cat(columns, 1)

    def losses(
        self,
        logits: torch.Tensor,
        encoded: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        terms = []
        for part, target in zip(self.parts, self.targets):
            soft = encoded[:, part.logits]
            weights = None if class_weights is None else class_weights[part.logits]
            losses = part.task.losses(logits[:, part.logits], soft.nan_to_num(), weights, smoothing)
            terms.append(losses.masked_fill(soft[:, 0].isnan(), 0) / _guess_loss(target))
        return torch.stack(terms).mean(0)

    def to_units(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.task.to_units(logits[:, part.logits]) for part in self.parts], 1)

    def measure(
        self, logits: torch.Tensor, labels: torch.Tensor, calibration: Calibration
    ) -> Measurements:
        encoded, log_odds, truth = self.encode(labels, logits), [], []
        columns = {"labels": labels.float(), "losses": self.losses(logits, encoded)}
        for number, part in enumerate(self.parts):
            filled = part.labels_in(labels).masked_fill(part.labels_in(labels).isnan(), 0)
            own = part.task.measure(logits[:, part.logits], filled, calibration.part(part.logits))
            for name, column in own.columns.items():
                columns[MultiOutputPredictions.column_name(number, name)] = column
            log_odds.append(own.log_odds)
            truth.append(own.truth)
        unknown = encoded.isnan()
        return Measurements(
            columns, torch.cat(log_odds, 1), torch.cat(truth, 1) & ~unknown, unknown
        )


def _guess_loss(target: Target) -> float:
    """The loss of logits that are all 0, which give equal probabilities or the mean value."""
    if target.task == Regression.name:
        return _NUMBER_GUESS_LOSS
    return math.log(max(len(target.classes), 2))
