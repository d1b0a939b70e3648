"""The evaluator."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator

from classifiers.checkpoint.card import MULTI_LABEL, SINGLE_LABEL
from classifiers.data.batch import path_of
from classifiers.data.labels import classes_of, task_of
from classifiers.device.distributed import gather_all
from classifiers.errors import require, some_of
from classifiers.evaluation.multi_label import MultiLabelPredictions
from classifiers.evaluation.predictions import Predictions, Scored

logger = logging.getLogger(__name__)
RESULTS: dict[str, type[Scored]] = {SINGLE_LABEL: Predictions, MULTI_LABEL: MultiLabelPredictions}


class ClassificationAcc(DatasetEvaluator):
    """The task's scores and its `loss`, over all processes. docs/evaluation.md lists them.

    After `evaluate`, `predictions` holds the result for each image.

    Args:
        classes: the names of the logits. By default, the dataset's classes. Logits beyond those
            that are named here stand for no class, and are left out.
        task: `single_label` or `multi_label`. By default, the dataset's.
    """

    def __init__(self, classes: Sequence[str] | None = None, task: str | None = None) -> None:
        require(task in (None, *RESULTS), f"task must be {' or '.join(RESULTS)}, not {task!r}.")
        self.classes, self.task = list(classes or ()), task
        self.predictions: Any = None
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
        results = RESULTS[self.task or task_of(self._dataset)]
        self._rows.append(results.measure(logits, labels.to(logits.device)))

    def evaluate(self) -> dict[str, float]:
        own = [torch.cat(self._rows).cpu().numpy()] if self._rows else []
        paths = [path_of(self._dataset, index) for index in self._indices]
        task, classes = (
            self.task or task_of(self._dataset),
            self.classes or classes_of(self._dataset),
        )
        parts = gather_all((own, self._indices, paths, self._unreadable, self._num_logits, task))
        unreadable = dict(sorted(item for part in parts for item in part[3].items()))
        why = f" {len(unreadable)} are unreadable: {some_of(unreadable, 3)}." if unreadable else ""
        require(any(part[0] for part in parts), f"There are no images to score.{why}")

        rows = np.concatenate([block for part in parts for block in part[0]])
        indices = [index for part in parts for index in part[1]]
        paths = [path for part in parts for path in part[2]]
        if len(indices) != len(rows):  # another loader's plain pairs
            indices = list(range(len(rows)))
            paths = list(map(str, indices))
        order = np.argsort(indices, kind="stable")
        num_logits, task = max(part[4:] for part in parts)  # a rank may have seen no image
        self.predictions = RESULTS[task].gather(
            rows[order],
            num_logits,
            indices=np.asarray(indices)[order],
            paths=[paths[row] for row in order],
            classes=classes or (),
            unreadable=unreadable,
        )
        if broken := int(self.predictions.is_broken.sum()):
            logger.warning(
                f"The model's output is not finite for {broken} images; they count as wrong."
            )
        return self.predictions.summary()
