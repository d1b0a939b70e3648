"""`OutputPredictions`, the base class for the results of a single output."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from classifiers.tasks.predictions.base import Cells, Predictions


@dataclass(kw_only=True)
class OutputPredictions(Predictions):
    """The results of a single output, whose images can be ranked by how wrong they are."""

    predicted: np.ndarray

    @property
    @abstractmethod
    def correct(self) -> np.ndarray:
        """Marks the images whose prediction is right."""

    @abstractmethod
    def most_disputed(self) -> np.ndarray:
        """Returns all rows, starting with those whose label is most likely to be wrong."""

    @abstractmethod
    def explained_logit(self, row: int) -> int:
        """Returns the logit whose heatmap best explains a wrong prediction."""

    @abstractmethod
    def caption(self, row: int) -> Cells:
        """The `label`, the `prediction`, and the words `before` it, under an image of a mistake."""

    @abstractmethod
    def dispute_cells(self, row: int) -> Cells:
        """The cells of suspects.csv that say how strongly the model disputes a label."""

    def reliability(self) -> list[tuple[float, float, int]]:
        """Returns the mean confidence, the accuracy and the size of each bin that is not empty."""
        return []

    def suspects(self) -> Iterator[Cells]:
        for row in self.most_disputed().tolist():
            trained_on = "" if self.trained_on is None else str(bool(self.trained_on[row]))
            cells = self.cells(row) | self.dispute_cells(row)
            yield {"path": self.paths[row], **cells, "trained_on": trained_on}
