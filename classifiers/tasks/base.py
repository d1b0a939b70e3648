"""`Task`, the interface through which all other code handles a kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from classifiers.checkpoint.calibration import Calibration
from classifiers.checkpoint.targets import Target
from classifiers.tasks.linear_heads import Head, HeadProblem
from classifiers.tasks.predictions import Measurements, Predictions
from classifiers.utils.errors import require

Thresholds = Sequence[float | None] | None  # for each class, its threshold or None


class Part(NamedTuple):
    """One of a model's outputs, which is a task of its own on some of the logits.

    Attributes:
        name: the column that it predicts. It is empty if the task has no `targets`.
        logits: its place among the logits, and among the results of `soft`.
        column: its column of the labels, or None if it has the labels to itself.
    """

    name: str
    task: "Task"
    logits: slice = slice(None)
    column: int | None = None

    def labels_in(self, labels: torch.Tensor) -> torch.Tensor:
        """Returns this output's share of the whole task's labels."""
        return labels if self.column is None else labels[:, self.column, None]


class Task(ABC):
    """The loss, head fitting, decoding and scoring for one kind of label.

    Labels are what a dataset gives: numbers are in the user's units, and NaN means unknown.
    `encode` turns them into what `losses` compares with the logits. `Classification` adds what only
    classes have, such as probabilities and thresholds.

    Attributes:
        name: the value of `model.task`, which checkpoints also store.
        description: what such data has, to complete the sentence "The data has ...".
        predictions_type: holds an evaluation's results, and gives its metrics and report sections.
        best_metric: the metric that selects `model_best.pth`, unless the config names another.
        min_classes: the fewest classes that a training dataset may have.
        allows_spare_outputs: whether a network may have more outputs than there are classes.
        allows_unknown_labels: whether labels may be NaN.
        targets: the predicted columns, for the tasks that need them described.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    predictions_type: ClassVar[type[Predictions]]
    best_metric: ClassVar[str]
    min_classes: ClassVar[int] = 1
    allows_spare_outputs: ClassVar[bool] = False
    allows_unknown_labels: ClassVar[bool] = True

    def __init__(self, targets: Sequence[Target] = ()) -> None:
        self.targets = tuple(targets)

    @property
    def parts(self) -> list[Part]:
        """The model's outputs. Most tasks have one, which is the task itself."""
        return [Part(self.targets[0].name if self.targets else "", self)]

    def check_dataset_task(self, dataset_task: "type[Task]", advice: str) -> None:
        """Raises a `UserError` that ends with `advice`, if such a dataset's labels are unusable."""
        require(
            dataset_task.name == self.name,
            f"The data has {dataset_task.description}, but the model is for {self.description}. "
            + advice,
        )

    # Training

    @abstractmethod
    def encode(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Converts a loader's labels to what `losses` takes."""

    def soft(self, encoded: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Returns encoded labels in the shape of the logits, in which they can be blended."""
        return encoded

    @abstractmethod
    def losses(
        self,
        logits: torch.Tensor,
        encoded: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        """Returns each image's loss, which depends on no other image. An unknown label adds 0.

        Args:
            encoded: the result of `encode` or of `soft`.
            class_weights, smoothing: these apply only to classes. There is a weight for each logit.
        """

    # Fitting a linear head on frozen features. Each of the `parts` is fitted separately.

    def candidate_heads(self, problem: HeadProblem, rows: torch.Tensor | slice) -> Iterator[Head]:
        """Fits each head that cross-validation may choose, on these rows of the problem."""
        raise NotImplementedError(f"The task {self.name} fits no head of its own.")

    def can_validate(self, soft: torch.Tensor, training_soft: torch.Tensor) -> torch.Tensor:
        """Marks the images that can test a head that was fitted on the training images."""
        return torch.ones(len(soft), dtype=torch.bool)

    def strata(self, soft: torch.Tensor) -> np.ndarray:
        """Returns a number for each image. Every fold gets a like share of low and high ones."""
        return soft.nan_to_num().argmax(1).numpy()

    # Using the model

    def to_units(self, logits: torch.Tensor) -> torch.Tensor:
        """Converts the logits that stand for numbers to the user's units, and keeps the others."""
        return logits

    @abstractmethod
    def measure(
        self, logits: torch.Tensor, labels: torch.Tensor, calibration: Calibration
    ) -> Measurements:
        """Computes what an evaluation keeps about some images, from float32 logits on the CPU.

        The logits are already divided by the calibration's temperature.
        """
