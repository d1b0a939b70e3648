"""Turns a network's logits into results, using nothing but the model's card.

A model has one output or several, and each is a set of classes or a number.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from classifiers.checkpoint import Calibration, ModelCard
from classifiers.runtime.outputs import class_result, number_result
from classifiers.runtime.results import (
    MultiOutputPrediction,
    NumberPrediction,
    Prediction,
)
from classifiers.tasks import Classification, Part, task_named


class Decoder(ABC):
    """Decodes one output of a model, or all of them together.

    Attributes:
        result_type: the class of the result for an unreadable image.
        export_name: what an exported model calls the result of `calibrated`.
        part: the output's name, task and place among the model's logits.
        names: the name of each of its logits. It is empty if the model names no classes.
        calibration: the part of the model's calibration that is for this output.
    """

    result_type: ClassVar[type[Prediction]] = Prediction
    export_name: ClassVar[str]

    def __init__(self, part: Part, names: Sequence[str], calibration: Calibration) -> None:
        self.part, self.names, self.calibration = part, list(names), calibration

    @property
    def outputs(self) -> Sequence["Decoder"]:
        """A decoder for each output."""
        return [self]

    def calibrated(self, logits: torch.Tensor) -> torch.Tensor:
        """Drops spare logits, applies the temperatures, and gives numbers in the user's units.

        The other methods take the result as their `scores`.
        """
        return self.part.task.to_units(
            self.calibration.scaled(logits[:, : len(self.names) or None])
        )

    @abstractmethod
    def decode(self, paths: Sequence[str], scores: torch.Tensor, top_k: int) -> list[Prediction]:
        """Returns a result for each image."""

    @abstractmethod
    def decisions(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns a mask of the predicted classes, in the shape of `scores`."""

    def explained_logit(self, result: Any) -> int:
        """Returns which of a single output's logits the heatmap of its `result` is for."""
        return 0


class ClassDecoder(Decoder):
    """Gives the most probable classes, and those that pass their thresholds."""

    export_name = "logits"

    def __init__(self, part: Part, names: Sequence[str], calibration: Calibration) -> None:
        super().__init__(part, names, calibration)
        assert isinstance(part.task, Classification)
        self.task, self.thresholds = part.task, calibration.thresholds
        # In a model with several outputs, a logit's name starts with the name of its column.
        self.classes = list(part.task.targets[0].classes if part.column is not None else names)

    def decisions(self, scores: torch.Tensor) -> torch.Tensor:
        return self.task.decisions(self.task.probabilities(scores), self.thresholds)

    def decode(self, paths: Sequence[str], scores: torch.Tensor, top_k: int) -> list[Prediction]:
        probabilities, decisions = (answer.numpy() for answer in self._answers(scores))
        confidences: list[float | None] = [None] * len(paths)
        if not self._predicts_top_class:
            task = self.task
            confidences = task.confidence(task.probabilities(scores), self.thresholds).tolist()
        return [
            class_result(path, self.classes, probabilities[n], decisions[n], top_k, confidences[n])
            for n, path in enumerate(paths)
        ]

    def explained_logit(self, result: Prediction) -> int:
        """The most probable predicted class, or the most probable of all if none is predicted."""
        predicted = getattr(result, "labels", None) or result.classes
        name = next(name for name in result.classes if name in predicted)
        return self.classes.index(name) if self.classes else int(name)

    @property
    def _predicts_top_class(self) -> bool:
        return self.task.predicts_top_class(self.thresholds)

    def _answers(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the probability of each of `classes`, and a mask of the predicted ones."""
        return self.task.probabilities(scores), self.decisions(scores)


class FlagDecoder(ClassDecoder):
    """Gives the one logit of a 0/1 column, among several outputs, as the classes `0` and `1`."""

    def __init__(self, part: Part, names: Sequence[str], calibration: Calibration) -> None:
        super().__init__(part, names, calibration)
        self.classes = ["0", "1"]

    def explained_logit(self, result: Prediction) -> int:
        return 0

    @property
    def _predicts_top_class(self) -> bool:
        return not self.thresholds

    def _answers(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        probability, is_set = super()._answers(scores)
        return torch.cat([1 - probability, probability], 1), torch.cat([~is_set, is_set], 1)


class NumberDecoder(Decoder):
    """Gives a value, and its prediction interval if the model is calibrated."""

    result_type = NumberPrediction
    export_name = "values"

    def decisions(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores, dtype=torch.bool)

    def decode(self, paths: Sequence[str], scores: torch.Tensor, top_k: int) -> list[Prediction]:
        values, margin = scores[:, 0].tolist(), self.calibration.margin
        return [number_result(path, value, margin) for path, value in zip(paths, values)]


class MultiOutputDecoder(Decoder):
    """Gives each output's result under the name of its column."""

    result_type = MultiOutputPrediction
    export_name = "outputs"

    def __init__(self, part: Part, names: Sequence[str], calibration: Calibration) -> None:
        super().__init__(part, names, calibration)
        self._outputs = [
            _decoder_of(output, names[output.logits], calibration.part(output.logits))
            for output in part.task.parts
        ]

    @property
    def outputs(self) -> Sequence[Decoder]:
        return self._outputs

    def decisions(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.cat([each.decisions(scores[:, each.part.logits]) for each in self.outputs], 1)

    def decode(self, paths: Sequence[str], scores: torch.Tensor, top_k: int) -> list[Prediction]:
        columns = [each.decode(paths, scores[:, each.part.logits], top_k) for each in self.outputs]
        names = [each.part.name for each in self.outputs]
        return [
            MultiOutputPrediction(path, outputs=dict(zip(names, row)))
            for path, row in zip(paths, zip(*columns))
        ]


def decoder_for(card: ModelCard) -> Decoder:
    """Returns the decoder of all of a model's outputs."""
    task = task_named(card.task, card.targets)
    names, calibration = card.class_names or (), card.calibration or Calibration()
    if task.parts[0].task is task:
        return _decoder_of(task.parts[0], names, calibration)
    return MultiOutputDecoder(Part("", task), names, calibration)


def _decoder_of(part: Part, names: Sequence[str], calibration: Calibration) -> Decoder:
    if not isinstance(part.task, Classification):
        return NumberDecoder(part, names, calibration)
    is_flag = part.column is not None and not part.task.targets[0].classes
    return (FlagDecoder if is_flag else ClassDecoder)(part, names, calibration)
