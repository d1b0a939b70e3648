"""`Classification`, the part of the task interface that only classes have."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from classifiers.tasks.base import Task, Thresholds
from classifiers.tasks.predictions.classes import ClassPredictions


class Classification(Task):
    """A task whose logits stand for classes, so that it has probabilities and thresholds.

    Unless a method says otherwise, logits, probabilities and masks are images x classes.

    Attributes:
        decision_metric: the title of the score that `score_decisions` computes.
        class_count_note: explains the table of class sizes in the dataset check, if needed.
    """

    predictions_type: ClassVar[type[ClassPredictions]]
    decision_metric: ClassVar[str]
    class_count_note: ClassVar[str] = ""

    # Training

    @abstractmethod
    def balancing_weights(self, counts: np.ndarray, images: int | np.ndarray) -> list[float]:
        """Returns `class_weights` that balance classes with `counts` of all the `images`.

        If some labels are unknown, `images` counts for each class those whose label is known.
        """

    @abstractmethod
    def baseline_logits(self, shares: torch.Tensor) -> torch.Tensor:
        """Returns the logits of a model that ignores the image and predicts each class's share."""

    # Decoding

    @abstractmethod
    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Converts logits to float32 probabilities."""

    @abstractmethod
    def decisions(self, probabilities: torch.Tensor, thresholds: Thresholds = None) -> torch.Tensor:
        """Returns a mask of the classes that are predicted."""

    @abstractmethod
    def confidence(
        self, probabilities: torch.Tensor, thresholds: Thresholds = None
    ) -> torch.Tensor:
        """Returns the model's confidence in its `decisions`, as one number for each image."""

    def predicts_top_class(self, thresholds: Thresholds) -> bool:
        """Whether every prediction is simply the class with the highest probability."""
        return False

    # Choosing thresholds

    def check_recall_aim(self, aimed: Sequence[str], classes: Sequence[str]) -> None:
        """Raises `UserError` if thresholds cannot give all `aimed` classes a recall at once.

        An empty `aimed` stands for all `classes`.
        """

    def outcomes_per_decision(self, num_classes: int) -> int:
        """The number of answers that one decision chooses between: by default, yes and no."""
        return 2

    def lowest_threshold(self, num_thresholds: int) -> float:
        """The lowest value at which this many thresholds do not interfere with each other."""
        return 0.0

    # Scoring

    @abstractmethod
    def score_decisions(self, decisions: torch.Tensor, truth: torch.Tensor) -> float:
        """Scores a mask of decisions against a mask of labels, from 0 to 1."""


def threshold_tensors(
    thresholds: Sequence[float | None], like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the thresholds on the device of `like`, and a mask of the classes that have one."""
    limits = torch.tensor([-1.0 if limit is None else limit for limit in thresholds]).to(like)
    return limits, limits >= 0
