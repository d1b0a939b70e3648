"""The evaluator."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator

from classifiers.data.batch import path_of
from classifiers.data.labels import classes_of
from classifiers.device.distributed import gather_all
from classifiers.errors import require, some_of
from classifiers.evaluation.predictions import Predictions

logger = logging.getLogger(__name__)


class ClassificationAcc(DatasetEvaluator):
    """Top-1 `accuracy`, `top5_accuracy` and cross-entropy `loss`, over all processes.

    After `evaluate`, `predictions` holds the result for each image.

    Args:
        classes: the names of the logits. By default, the dataset's classes. Logits beyond those
            that are named here stand for no class, and are left out.
    """

    SCORES: tuple[str, ...] = ("accuracy", "top5_accuracy", "balanced_accuracy", "loss")

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        self.classes = list(classes or ())
        self.predictions: Predictions | None = None
        self.reset()

    def reset(self) -> None:
        self._rows: list[torch.Tensor] = []
        self._indices: list[int] = []
        self._unreadable: dict[str, str] = {}
        self._dataset: Any = None
        self._num_logits = 0

    def process(self, inputs: Any, outputs: torch.Tensor) -> None:
        """Leaves its results on the device, so that the next batch is not held up."""
        _, labels = inputs
        self._dataset = getattr(inputs, "dataset", None)
        for index, reason in getattr(inputs, "unreadable", {}).items():
            self._unreadable[path_of(self._dataset, index)] = reason
        self._indices += getattr(inputs, "indices", [])
        if not len(labels):
            return
        logits = outputs.detach()[:, : len(self.classes) or None].float()
        self._num_logits = logits.shape[1]
        labels = labels.to(logits.device).reshape(-1).long()
        log_p = logits.log_softmax(1)
        valid = ~log_p.isnan().any(1)
        predicted = torch.where(valid, logits.argmax(1), -1)
        top5 = logits.topk(min(5, self._num_logits)).indices
        in_top5 = ((top5 == labels[:, None]).any(1) | (predicted == labels)) & valid
        losses = -log_p.gather(1, labels.clamp(0, self._num_logits - 1)[:, None])[:, 0]
        columns = (labels, predicted, log_p.amax(1).exp().nan_to_num(), losses, in_top5)
        self._rows.append(torch.stack([column.float() for column in columns], 1))

    def evaluate(self) -> dict[str, float]:
        rows = torch.cat(self._rows).cpu().numpy() if self._rows else np.empty((0, 5), np.float32)
        paths = [path_of(self._dataset, index) for index in self._indices]
        parts = gather_all((rows, self._indices, paths, self._unreadable, self._num_logits))
        rows = np.concatenate([part[0] for part in parts])
        unreadable = dict(sorted(item for part in parts for item in part[3].items()))
        why = f" {len(unreadable)} are unreadable: {some_of(unreadable, 3)}." if unreadable else ""
        require(len(rows), f"There are no images to score.{why}")

        indices = [index for part in parts for index in part[1]]
        paths = [path for part in parts for path in part[2]]
        if len(indices) != len(rows):  # another loader's plain pairs
            indices = list(range(len(rows)))
            paths = list(map(str, indices))
        order = np.argsort(indices, kind="stable")
        labels, predicted, confidence, losses, in_top5 = rows[order].T
        num_logits = max(part[4] for part in parts)
        require(
            labels.min() >= 0 and labels.max() < num_logits,
            f"The labels run from {labels.min():.0f} to {labels.max():.0f}, but the model has "
            f"{num_logits} outputs. Set model.model.num_classes to the number of classes.",
        )
        if broken := int((predicted < 0).sum()):
            logger.warning(
                f"The model's output is not finite for {broken} images; they count as wrong."
            )
        self.predictions = Predictions(
            np.asarray(indices)[order],
            [paths[row] for row in order],
            labels.astype(np.int64),
            predicted.astype(np.int64),
            confidence,
            losses,
            in_top5.astype(bool),
            self.classes or classes_of(self._dataset) or (),
            unreadable,
        )
        return self.predictions.summary()
