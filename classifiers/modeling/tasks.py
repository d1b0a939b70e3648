"""All that follows from the kind of label."""

from typing import Protocol

import torch
from torch.nn import functional as F

from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.errors import require


class Task(Protocol):
    best_metric: str  # what `model_best.pth` goes by, unless the config says

    def targets(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """A loader's labels, as a loss takes them."""

    def soft(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The targets in the shape of the logits, so that they can be mixed."""

    def losses(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        """One for each image."""

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor: ...


class SingleLabel:
    """Each image is of one class. A label is its number, or a probability for each class."""

    best_metric = "accuracy"

    def targets(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return labels if labels.shape == logits.shape else labels.reshape(-1).long()

    def soft(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return F.one_hot(targets, logits.shape[1]) if targets.dim() == 1 else targets

    def losses(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        return F.cross_entropy(
            logits, targets, class_weights, reduction="none", label_smoothing=smoothing
        )

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().softmax(1)


_TASKS: dict[str, Task] = {SINGLE_LABEL: SingleLabel()}


def task_named(name: str) -> Task:
    require(name in _TASKS, f"task must be {' or '.join(_TASKS)}, not {name!r}.")
    return _TASKS[name]
