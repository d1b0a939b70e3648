"""All that follows from the kind of label."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional as F

from classifiers.checkpoint.card import MULTI_LABEL, SINGLE_LABEL
from classifiers.errors import require

logger = logging.getLogger(__name__)
Thresholds = Sequence[float | None] | None


class Task(Protocol):
    best_metric: str  # what `model_best.pth` goes by, unless the config says
    is_exclusive: bool  # an image has exactly one class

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

    def balancing_weights(self, counts: np.ndarray, images: int) -> list[float]:
        """The `class_weights` for classes with these numbers of images."""

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor: ...

    def decisions(self, probabilities: torch.Tensor, thresholds: Thresholds = None) -> torch.Tensor:
        """A mask of the classes that are predicted."""

    def confidence(
        self, probabilities: torch.Tensor, thresholds: Thresholds = None
    ) -> torch.Tensor:
        """In the `decisions`: one number for each image."""


class SingleLabel:
    """Each image is of one class. A label is its number, or a probability for each class."""

    best_metric, is_exclusive = "accuracy", True
    _batches_to_check = 10

    def targets(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if labels.shape != logits.shape:
            return labels.reshape(-1).long()
        if self._batches_to_check:  # only the first few, since it waits for the device
            self._batches_to_check -= 1
            if labels.sum(1).max() > 1.5:
                self._batches_to_check = 0
                logger.warning(
                    "Some images have several labels, but the loss is for one label an image. "
                    "Set model.task=multi_label."
                )
        return labels if labels.is_floating_point() else labels.float()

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

    def balancing_weights(self, counts: np.ndarray, images: int) -> list[float]:
        """Inverse to each class's size, and one on average over the images."""
        return (images / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()

    def decisions(self, probabilities: torch.Tensor, thresholds: Thresholds = None) -> torch.Tensor:
        """The likeliest class that reaches its threshold, or else the likeliest that has none. So
        if all have one, an image may get no class."""
        ranks = probabilities
        if thresholds:
            limits, has_limit = _limits(thresholds, probabilities)
            ranks = torch.where(has_limit, torch.where(ranks >= limits, ranks + 2, -1), ranks)
        classes = torch.arange(ranks.shape[1], device=ranks.device)
        return (classes == ranks.argmax(1, keepdim=True)) & ~(ranks < 0)

    def confidence(
        self, probabilities: torch.Tensor, thresholds: Thresholds = None
    ) -> torch.Tensor:
        """The probability of the predicted class, or of the likeliest if none is."""
        decided = self.decisions(probabilities, thresholds)
        return (probabilities * (decided | ~decided.any(1, keepdim=True))).amax(1)


class MultiLabel:
    """Each class is a yes or a no of its own. A label is a row of 0s and 1s, or one class's number.

    A class's weight is that of its yeses, as `pos_weight` is in PyTorch's binary cross-entropy.
    """

    best_metric, is_exclusive = "mean_average_precision", False

    def targets(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if labels.shape == logits.shape:
            return labels.float()
        require(
            labels.numel() == len(logits),
            f"The labels are {tuple(labels.shape)}, but the logits {tuple(logits.shape)}. "
            "Set model.model.num_classes to the number of labels.",
        )
        return F.one_hot(labels.reshape(-1).long(), logits.shape[1]).float()

    def soft(self, targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return targets

    def losses(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        targets = targets * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(
            logits, targets, reduction="none", pos_weight=class_weights
        ).mean(1)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().sigmoid()

    def balancing_weights(self, counts: np.ndarray, images: int) -> list[float]:
        """A class's yeses weigh as much as its noes."""
        return (np.maximum(images - counts, 1) / np.where(counts, counts, images)).tolist()

    def decisions(self, probabilities: torch.Tensor, thresholds: Thresholds = None) -> torch.Tensor:
        if not thresholds:
            return probabilities > 0.5
        limits, has_limit = _limits(thresholds, probabilities)
        return (has_limit & (probabilities >= limits)) | (~has_limit & (probabilities > 0.5))

    def confidence(
        self, probabilities: torch.Tensor, thresholds: Thresholds = None
    ) -> torch.Tensor:
        """That of the least certain yes or no."""
        decided = self.decisions(probabilities, thresholds)
        return torch.where(decided, probabilities, 1 - probabilities).amin(1)


def _limits(
    thresholds: Sequence[float | None], like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The thresholds, and a mask of the classes that have one."""
    limits = torch.tensor([-1.0 if limit is None else limit for limit in thresholds]).to(like)
    return limits, limits >= 0


_TASKS: dict[str, type[Task]] = {SINGLE_LABEL: SingleLabel, MULTI_LABEL: MultiLabel}


def task_named(name: str) -> Task:
    require(name in _TASKS, f"task must be {' or '.join(_TASKS)}, not {name!r}.")
    return _TASKS[name]()
