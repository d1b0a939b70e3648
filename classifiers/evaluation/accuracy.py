"""The evaluator."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from classifiers.checkpoint.card import MULTI_LABEL, SINGLE_LABEL, Calibration
from classifiers.data.batch import path_of
from classifiers.data.labels import classes_of, task_of
from classifiers.device.distributed import gather_all
from classifiers.errors import require, some_of
from classifiers.evaluation.multi_label import MultiLabelPredictions
from classifiers.evaluation.odds import BLOCK, Odds, are_whole, collect
from classifiers.evaluation.predictions import Predictions, Scored
from classifiers.evaluation.ranking import rank_images

logger = logging.getLogger(__name__)
RESULTS: dict[str, type[Scored]] = {SINGLE_LABEL: Predictions, MULTI_LABEL: MultiLabelPredictions}


class ClassificationAcc(DatasetEvaluator):
    """The task's scores and its `loss`, over all processes. docs/evaluation.md lists them.

    After `evaluate`, `predictions` holds the result for each image.

    Args:
        classes: the names of the logits. By default, the dataset's classes. Logits beyond those
            that are named here stand for no class, and are left out.
        task: `single_label` or `multi_label`. By default, the dataset's.
        probabilities: a run also writes probabilities.csv, with a column for each class.
        flip_averaging: `evaluate` takes the mean of the logits of an image and its mirror image.
        scratch_gb: the most that a process may keep in a temporary file, at 4 bytes for each image
            and class. Past it there is no ROC-AUC or average precision. `probabilities` lifts it.
    """

    probabilities, flip_averaging, scratch_gb = False, False, 8.0  # for a subclass's own __init__
    calibration = Calibration()  # a run sets that of its card

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        task: str | None = None,
        probabilities: bool = False,
        flip_averaging: bool = False,
        scratch_gb: float = 8.0,
    ) -> None:
        require(task in (None, *RESULTS), f"task must be {' or '.join(RESULTS)}, not {task!r}.")
        for name, value in (("probabilities", probabilities), ("flip_averaging", flip_averaging)):
            require(value in (True, False), f"{name} must be true or false, not {value!r}.")
        require(
            isinstance(scratch_gb, int | float) and scratch_gb >= 0,
            f"scratch_gb must be a number, 0 or more, not {scratch_gb!r}.",
        )
        self.classes, self.task = list(classes or ()), task
        self.probabilities, self.flip_averaging = probabilities, flip_averaging
        self.scratch_gb = scratch_gb
        self.predictions: Any = None
        self.reset()

    def reset(self) -> None:
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []  # logits and labels
        self._num_waiting = 0
        # A record an image, in one buffer: many small arrays would pin the heap between them.
        self._kept = bytearray()
        self._record: Any = None
        self._odds = Odds(math.inf if self.probabilities else self.scratch_gb)
        self._indices: list[int] = []
        self._unreadable: dict[str, str] = {}
        self._dataset: Any = None

    def process(self, inputs: Any, outputs: torch.Tensor) -> None:
        """Leaves the logits on the device until there are many, so as seldom to wait for it."""
        _, labels = inputs
        self._dataset = getattr(inputs, "dataset", None)
        for index, reason in getattr(inputs, "unreadable", {}).items():
            self._unreadable[path_of(self._dataset, index)] = reason
        self._indices += getattr(inputs, "indices", [])
        if not len(labels):
            return
        logits = outputs.detach()[:, : len(self.classes) or None].to(torch.float32, copy=True)
        self._waiting.append((logits, torch.atleast_1d(labels).clone()))
        self._num_waiting += logits.numel()
        if self._num_waiting >= BLOCK:
            self._measure()

    def _measure(self) -> None:
        logits, labels = (torch.cat(column).cpu() for column in zip(*self._waiting))
        self._waiting, self._num_waiting = [], 0
        results, fitted = RESULTS[self.task or task_of(self._dataset)], self.calibration
        kept, odds, truth = results.measure(logits / fitted.temperature, labels, fitted.thresholds)
        columns = {name: column.numpy() for name, column in kept.items()}
        self._record = np.dtype([(name, c.dtype, c.shape[1:]) for name, c in columns.items()])
        self._kept += np.rec.fromarrays(list(columns.values()), self._record).data
        self._odds.add(odds.numpy(), truth.numpy())

    def evaluate(self) -> dict[str, float]:
        if self._waiting:
            self._measure()
        paths = [path_of(self._dataset, index) for index in self._indices]
        task, classes = (
            self.task or task_of(self._dataset),
            self.classes or classes_of(self._dataset),
        )
        own = [np.frombuffer(self._kept, self._record)] if self._kept else []
        parts: list[Any] = gather_all((own, self._indices, paths, self._unreadable, task))
        unreadable = dict(sorted(item for part in parts for item in part[3].items()))
        why = f" {len(unreadable)} are unreadable: {some_of(unreadable, 3)}." if unreadable else ""
        require(any(part[0] for part in parts), f"There are no images to score.{why}")

        blocks, indices, paths = ([item for part in parts for item in part[n]] for n in range(3))
        if len(indices) != (count := sum(map(len, blocks))):
            indices = list(range(count))  # another loader's plain pairs
            paths = list(map(str, indices))
        order = np.argsort(indices, kind="stable")
        fields: dict[str, Any] = {
            name: np.concatenate([block[name] for block in blocks])[order]
            for name in blocks[0].dtype.names
        }
        fields |= dict(indices=np.asarray(indices)[order], paths=[paths[row] for row in order])
        fields |= dict(classes=classes or (), unreadable=unreadable)
        task = next(part[4] for part in parts if part[0])  # a rank may have seen no image
        fields |= dict(rankings=rank_images([self._odds], count), odds=[self._odds])
        self.predictions = RESULTS[task](**fields)
        if self.probabilities and are_whole([self._odds], "probabilities.csv"):
            whole = collect(self._odds)
            if are_whole([whole], "probabilities.csv") and comm.is_main_process():
                self.predictions.odds_of = lambda row: whole.read(int(order[row]))[0]
        if broken := int(self.predictions.is_broken.sum()):
            logger.warning(
                f"The model's output is not finite for {broken} images; they count as wrong."
            )
        return self.predictions.summary()


def ours_among(evaluator: Any) -> list[ClassificationAcc]:
    """Of one evaluator, a list of them, or detectron2's `DatasetEvaluators`."""
    parts = (
        getattr(evaluator, "_evaluators", [evaluator])
        if hasattr(evaluator, "process")
        else evaluator
    )
    return [part for part in parts if isinstance(part, ClassificationAcc)]
