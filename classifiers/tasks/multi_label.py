"""The `multi_label` task, in which an image may have any number of classes, or none."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F

from classifiers.checkpoint.calibration import Calibration
from classifiers.checkpoint.card import MULTI_LABEL, SINGLE_LABEL
from classifiers.tasks.base import Task, Thresholds
from classifiers.tasks.classification import Classification, threshold_tensors
from classifiers.tasks.linear_heads import Head, HeadProblem, logistic_regressions
from classifiers.tasks.metrics import Counts, bin_sums
from classifiers.tasks.predictions import Measurements
from classifiers.tasks.predictions.multi_label import MultiLabelPredictions
from classifiers.utils.errors import require


class MultiLabel(Classification):
    """A sigmoid for each class, with binary cross-entropy.

    A label is a row of 0s and 1s, with NaN where unknown, or the number of a single class. A class
    weight applies to the images that have the class, like `pos_weight` in PyTorch.
    """

    name = MULTI_LABEL
    description = "several labels an image"
    predictions_type = MultiLabelPredictions
    best_metric = "mean_average_precision"
    decision_metric = "micro F1"
    class_count_note = "An image counts under each of its labels."

    def check_dataset_task(self, dataset_task: type[Task], advice: str) -> None:
        if dataset_task.name != SINGLE_LABEL:
            super().check_dataset_task(dataset_task, advice)

    def encode(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if labels.shape == logits.shape:
            return labels.float()
        require(
            labels.numel() == len(logits),
            f"The labels are {tuple(labels.shape)}, but the logits {tuple(logits.shape)}. "
            "Set model.model.num_classes to the number of labels.",
        )
        return F.one_hot(labels.reshape(-1).long(), logits.shape[1]).float()

    def losses(
        self,
        logits: torch.Tensor,
        encoded: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        smoothed = encoded.nan_to_num() * (1 - smoothing) + smoothing / 2
        terms = F.binary_cross_entropy_with_logits(
            logits, smoothed, reduction="none", pos_weight=class_weights
        )
        return terms.masked_fill(encoded.isnan(), 0).mean(1)

    def candidate_heads(self, problem: HeadProblem, rows: torch.Tensor | slice) -> Iterator[Head]:
        return logistic_regressions(problem, rows, self.losses, problem.targets.shape[1])

    def balancing_weights(self, counts: np.ndarray, images: int | np.ndarray) -> list[float]:
        """The images that have a class together weigh as much as those that lack it."""
        divisors = np.where(counts, counts, np.maximum(images, 1))
        return (np.maximum(images - counts, 1) / divisors).tolist()

    def baseline_logits(self, shares: torch.Tensor) -> torch.Tensor:
        return shares.logit()

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().sigmoid()

    def decisions(self, probabilities: torch.Tensor, thresholds: Thresholds = None) -> torch.Tensor:
        if not thresholds:
            return probabilities > 0.5
        limits, has_limit = threshold_tensors(thresholds, probabilities)
        return (has_limit & (probabilities >= limits)) | (~has_limit & (probabilities > 0.5))

    def confidence(
        self, probabilities: torch.Tensor, thresholds: Thresholds = None
    ) -> torch.Tensor:
        """The probability of the image's least certain yes or no."""
        decided = self.decisions(probabilities, thresholds)
        return torch.where(decided, probabilities, 1 - probabilities).amin(1)

    def measure(
        self, logits: torch.Tensor, labels: torch.Tensor, calibration: Calibration
    ) -> Measurements:
        encoded, thresholds = self.encode(labels, logits), calibration.thresholds
        truth, unknown, probabilities = encoded == 1, encoded.isnan(), self.probabilities(logits)
        require(
            (truth | unknown | (encoded == 0)).all(),
            "To be scored, each label must be 0 or 1, or NaN if it is unknown.",
        )
        finite = probabilities.nan_to_num()
        of_labels = torch.where(truth, finite, 1 - finite).masked_fill(unknown, 1)
        bins = bin_sums(finite.numpy(), truth.numpy(), ~unknown.numpy())
        columns = {
            "labels": truth,
            "unknown": unknown,
            "predicted": self.decisions(probabilities, thresholds),
            "confidence": self.confidence(probabilities, thresholds).nan_to_num(),
            "losses": self.losses(logits, encoded),
            "lowest_probability": of_labels.amin(1),
            "has_nan": logits.isnan().any(1),
            "bins": torch.from_numpy(bins).float(),
        }
        return Measurements(columns, logits, truth, unknown)

    def score_decisions(self, decisions: torch.Tensor, truth: torch.Tensor) -> float:
        return float(Counts.of_masks(decisions, truth).total().f1)
