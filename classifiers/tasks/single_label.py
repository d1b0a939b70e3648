"""The `single_label` task, in which each image has exactly one class."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional as F

from classifiers.checkpoint.calibration import Calibration
from classifiers.checkpoint.card import SINGLE_LABEL
from classifiers.tasks.base import Task, Thresholds
from classifiers.tasks.classification import Classification, threshold_tensors
from classifiers.tasks.linear_heads import Head, HeadProblem, discriminants, logistic_regressions
from classifiers.tasks.predictions import Measurements
from classifiers.tasks.predictions.single_label import BROKEN, NO_CLASS, SingleLabelPredictions
from classifiers.utils.errors import require, some_of

_MAX_LOGISTIC = 5e9  # images x features x classes; a larger logistic regression takes many minutes


class SingleLabel(Classification):
    """Softmax with cross-entropy. A label is a class number, or a probability for each class."""

    name = SINGLE_LABEL
    description = "one label an image"
    predictions_type = SingleLabelPredictions
    best_metric = decision_metric = "accuracy"
    min_classes = 2
    allows_spare_outputs = True
    allows_unknown_labels = False
    _batches_to_check = 10  # only the first few, because the check waits for the device

    def check_dataset_task(self, dataset_task: type[Task], advice: str) -> None:
        if dataset_task.name != SINGLE_LABEL:
            super().check_dataset_task(dataset_task, advice)

    def encode(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if labels.shape != logits.shape:
            return labels.reshape(-1).long()
        if self._batches_to_check:
            self._batches_to_check -= 1
            require(
                labels.sum(1).max() <= 1.5,
                "Some images have several labels, but the model is for one label an image. "
                "Set model.task=multi_label.",
            )
        return labels if labels.is_floating_point() else labels.float()

    def soft(self, encoded: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return F.one_hot(encoded, logits.shape[1]) if encoded.dim() == 1 else encoded

    def losses(
        self,
        logits: torch.Tensor,
        encoded: torch.Tensor,
        class_weights: torch.Tensor | None = None,
        smoothing: float = 0.0,
    ) -> torch.Tensor:
        return F.cross_entropy(
            logits, encoded, class_weights, reduction="none", label_smoothing=smoothing
        )

    def balancing_weights(self, counts: np.ndarray, images: int | np.ndarray) -> list[float]:
        """The weights are inverse to the class sizes, and average 1 over the images."""
        return (images / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()

    def candidate_heads(self, problem: HeadProblem, rows: torch.Tensor | slice) -> Iterator[Head]:
        yield from discriminants(problem, rows)
        if problem.features.numel() * problem.targets.shape[1] <= _MAX_LOGISTIC:
            shares, classes = problem.targets.max(1)
            labels = classes if problem.is_large and (shares == 1).all() else None
            yield from logistic_regressions(problem, rows, self.losses, 1, labels)

    def can_validate(self, soft: torch.Tensor, training_soft: torch.Tensor) -> torch.Tensor:
        """A head cannot predict a class that it has never seen, so such images are left out."""
        return soft[:, training_soft.sum(0) == 0].sum(1) == 0

    def baseline_logits(self, shares: torch.Tensor) -> torch.Tensor:
        return shares.log()

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().softmax(1)

    def decisions(self, probabilities: torch.Tensor, thresholds: Thresholds = None) -> torch.Tensor:
        """Picks the likeliest class that reaches its threshold, or else the likeliest class that
        has no threshold. If every class has a threshold, an image may therefore get no class."""
        ranks = probabilities
        if thresholds:
            limits, has_limit = threshold_tensors(thresholds, probabilities)
            ranks = torch.where(has_limit, torch.where(ranks >= limits, ranks + 2, -1), ranks)
        classes = torch.arange(ranks.shape[1], device=ranks.device)
        return (classes == ranks.argmax(1, keepdim=True)) & ~(ranks < 0)

    def confidence(
        self, probabilities: torch.Tensor, thresholds: Thresholds = None
    ) -> torch.Tensor:
        """The probability of the predicted class, or of the likeliest if none is predicted."""
        decided = self.decisions(probabilities, thresholds)
        return (probabilities * (decided | ~decided.any(1, keepdim=True))).amax(1)

    def predicts_top_class(self, thresholds: Thresholds) -> bool:
        return not thresholds

    def check_recall_aim(self, aimed: Sequence[str], classes: Sequence[str]) -> None:
        require(
            len(set(aimed)) == 1,
            lambda say: "With one label an image, one class's recall is gained at the cost of "
            f"the others'. Name that class with {say.classes}, one of {some_of(classes)}.",
        )

    def outcomes_per_decision(self, num_classes: int) -> int:
        return num_classes

    def lowest_threshold(self, num_thresholds: int) -> float:
        """Thresholds compete for an image, but only one class can have a probability above 0.5."""
        return 0.5 if num_thresholds > 1 else 0.0

    def measure(
        self, logits: torch.Tensor, labels: torch.Tensor, calibration: Calibration
    ) -> Measurements:
        require(
            labels.numel() == len(logits),
            "To be scored, an image needs one class number. For several labels an image, set "
            "model.task=multi_label.",
        )
        labels, num_classes = labels.reshape(-1).long(), logits.shape[1]
        require(
            labels.min() >= 0 and labels.max() < num_classes,
            f"The labels run from {labels.min()} to {labels.max()}, but the model has "
            f"{num_classes} outputs. Set model.model.num_classes to the number of classes.",
        )
        log_probabilities = logits.log_softmax(1)
        is_valid = ~log_probabilities.isnan().any(1)
        predicted, confidence, columns = logits.argmax(1), log_probabilities.amax(1).exp(), {}
        if thresholds := calibration.thresholds:
            is_right = (predicted == labels) & is_valid
            columns["top_class"] = torch.stack([confidence.nan_to_num(), is_right], 1)
            probabilities = self.probabilities(logits)
            has_class, predicted = self.decisions(probabilities, thresholds).max(1)
            predicted = torch.where(has_class, predicted, NO_CLASS)
            confidence = self.confidence(probabilities, thresholds)
        predicted = torch.where(is_valid, predicted, BROKEN)
        top5 = logits.topk(min(5, num_classes)).indices
        columns |= {
            "labels": labels,
            "predicted": predicted,
            "confidence": confidence.nan_to_num(),
            "losses": -log_probabilities.gather(1, labels[:, None])[:, 0],
            "in_top5": ((top5 == labels[:, None]).any(1) | (predicted == labels)) & is_valid,
        }
        log_odds = softmax_log_odds(logits).masked_fill_(~is_valid[:, None], torch.nan)
        return Measurements(columns, log_odds, labels[:, None] == torch.arange(num_classes))

    def score_decisions(self, decisions: torch.Tensor, truth: torch.Tensor) -> float:
        return float((decisions == truth).all(1).double().mean())


def softmax_log_odds(logits: torch.Tensor) -> torch.Tensor:
    """Subtracts from each logit the logsumexp of the others.

    This is computed in float64, so that equal odds round to the same float32.
    """
    wide = logits.to(torch.float64, copy=True)
    highest, top = wide.max(1, keepdim=True)
    others = wide.sub_(highest).exp().scatter_(1, top, 0)
    rest = others.sum(1, keepdim=True)
    wide -= others.neg_().add_(1 + rest).scatter_(1, top, rest).log_()
    return wide.float()
