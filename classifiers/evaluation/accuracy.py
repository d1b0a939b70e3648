"""`ClassificationAcc`, the built-in evaluator, which computes the metrics of any task."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from classifiers.checkpoint import Calibration, Target
from classifiers.data.datasets.labels import classes_of, path_of, targets_of, task_of
from classifiers.device.distributed import gather_all
from classifiers.evaluation.ranking import rank_images
from classifiers.evaluation.score_store import BLOCK, ScoreStore, are_complete, gather_scores
from classifiers.tasks import task_named, task_type
from classifiers.utils.errors import require, some_of

logger = logging.getLogger(__name__)


class _RankResults(NamedTuple):
    """What one process has measured."""

    records: np.ndarray | None  # a record for each image; None if the process saw no image
    indices: list[int]
    paths: list[str]
    unreadable: dict[str, str]
    task: str
    targets: Sequence[Target]


class ClassificationAcc(DatasetEvaluator):
    """Computes the task's metrics and `loss` over all processes. docs/evaluation.md lists them.

    `evaluate` returns the metrics by name. After it, `predictions` holds each image's result.

    Args:
        classes: the class name of each logit. By default, these are the dataset's classes. Any
            further logits stand for no class, and are ignored.
        task: the name of a task, such as `single_label` or `multi_label`. By default, it is the
            dataset's task.
        probabilities: make a run also write probabilities.csv, with a column for each class.
        flip_averaging: average the logits of each image and of its mirror image.
        scratch_gb: the size limit of each process's temporary file, which takes 4 bytes for each
            image and class. Beyond it, ROC-AUC and average precision are not computed. The limit
            does not apply with `probabilities`.
        targets: the predicted columns of a model for numbers or for several outputs. By default,
            these are the dataset's.

    Raises:
        UserError: an argument is invalid, or `evaluate` is called with no readable image.
    """

    # These defaults serve a subclass whose `__init__` does not call this one.
    probabilities, flip_averaging, scratch_gb = False, False, 8.0
    calibration = Calibration()  # a run replaces it with the model's calibration
    targets: Sequence[Target] = ()

    def __init__(
        self,
        classes: Sequence[str] | None = None,
        task: str | None = None,
        probabilities: bool = False,
        flip_averaging: bool = False,
        scratch_gb: float = 8.0,
        targets: Sequence[Target] = (),
    ) -> None:
        if task is not None:
            task_type(task)  # refuses an unknown name
        for name, value in (("probabilities", probabilities), ("flip_averaging", flip_averaging)):
            require(value in (True, False), f"{name} must be true or false, not {value!r}.")
        require(
            isinstance(scratch_gb, int | float) and scratch_gb >= 0,
            f"scratch_gb must be a number, 0 or more, not {scratch_gb!r}.",
        )
        self.classes, self.task = list(classes or ()), task
        self.probabilities, self.flip_averaging = probabilities, flip_averaging
        self.scratch_gb, self.targets = scratch_gb, tuple(targets)
        self.predictions: Any = None
        self.reset()

    def reset(self) -> None:
        """Forgets all images, to start a new evaluation."""
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []  # logits and labels
        self._num_pending = 0
        # All images' records share one buffer, because many small arrays would fragment the heap.
        self._records = bytearray()
        self._record_type: Any = None
        self._score_store = ScoreStore(math.inf if self.probabilities else self.scratch_gb)
        self._indices: list[int] = []
        self._unreadable: dict[str, str] = {}
        self._dataset: Any = None

    def process(self, inputs: Any, outputs: torch.Tensor) -> None:
        """Takes a batch of `(images, labels)` and the model's logits for it.

        The logits stay on the device until there are many, so that this seldom waits for it.
        """
        _, labels = inputs
        self._dataset = getattr(inputs, "dataset", None)
        for index, reason in getattr(inputs, "unreadable", {}).items():
            self._unreadable[path_of(self._dataset, index)] = reason
        self._indices += getattr(inputs, "indices", [])
        if not len(labels):
            return
        logits = outputs.detach()[:, : len(self.classes) or None].to(torch.float32, copy=True)
        self._pending.append((logits, torch.atleast_1d(labels).clone()))
        self._num_pending += logits.numel()
        if self._num_pending >= BLOCK:
            self._measure_pending()

    def _measure_pending(self) -> None:
        logits, labels = (torch.cat(column).cpu() for column in zip(*self._pending))
        self._pending, self._num_pending = [], 0
        task = task_named(*self._task_and_targets())
        measured = task.measure(self.calibration.scaled(logits), labels, self.calibration)
        columns = {name: column.numpy() for name, column in measured.columns.items()}
        self._record_type = np.dtype([(name, c.dtype, c.shape[1:]) for name, c in columns.items()])
        self._records += np.rec.fromarrays(list(columns.values()), self._record_type).data
        unknown = None if measured.unknown is None else measured.unknown.numpy()
        self._score_store.add(measured.log_odds.numpy(), measured.truth.numpy(), unknown)

    def _task_and_targets(self) -> tuple[str, Sequence[Target]]:
        return self.task or task_of(self._dataset), self.targets or targets_of(self._dataset)

    def _results_of_this_rank(self) -> _RankResults:
        if self._pending:
            self._measure_pending()
        return _RankResults(
            np.frombuffer(self._records, self._record_type) if self._records else None,
            self._indices,
            [path_of(self._dataset, index) for index in self._indices],
            self._unreadable,
            *self._task_and_targets(),
        )

    def evaluate(self) -> dict[str, Any]:
        """Returns the metrics over the images of all ranks. All ranks must call it."""
        ranks: list[_RankResults] = gather_all(self._results_of_this_rank())
        unreadable = dict(sorted(item for rank in ranks for item in rank.unreadable.items()))
        blocks: list[Any] = [rank.records for rank in ranks if rank.records is not None]
        why = f" {len(unreadable)} are unreadable: {some_of(unreadable, 3)}." if unreadable else ""
        require(blocks, f"There are no images to score.{why}")

        indices = [index for rank in ranks for index in rank.indices]
        paths = [path for rank in ranks for path in rank.paths]
        if len(indices) != (num_images := sum(map(len, blocks))):
            indices = list(range(num_images))  # a custom loader's batches have no indices
            paths = list(map(str, indices))
        order = np.argsort(indices, kind="stable")
        columns: dict[str, Any] = {
            name: np.concatenate([block[name] for block in blocks])[order]
            for name in blocks[0].dtype.names
        }
        first = next(rank for rank in ranks if rank.records is not None)
        self.predictions = task_type(first.task).predictions_type.from_columns(
            columns,
            targets=first.targets,
            indices=np.asarray(indices)[order],
            paths=[paths[row] for row in order],
            classes=self.classes or classes_of(self._dataset) or (),
            unreadable=unreadable,
            rankings=rank_images([self._score_store], num_images),
            score_stores=[self._score_store],
        )
        if self.probabilities and are_complete([self._score_store], "probabilities.csv"):
            all_scores = gather_scores(self._score_store)
            if are_complete([all_scores], "probabilities.csv") and comm.is_main_process():
                self.predictions.log_odds_of = lambda row: all_scores.read(int(order[row]))[0]
        if num_broken := int(self.predictions.is_broken.sum()):
            effect = self.predictions.REPORT_WORDS["if_broken"]
            logger.warning(f"The model's output is not finite for {num_broken} images; {effect}.")
        return self.predictions.summary()


def builtin_evaluators(evaluator: Any) -> list[ClassificationAcc]:
    """Finds each `ClassificationAcc` in an evaluator, a list of them, or a `DatasetEvaluators`."""
    is_list = not hasattr(evaluator, "process")
    parts = evaluator if is_list else getattr(evaluator, "_evaluators", [evaluator])
    return [part for part in parts if isinstance(part, ClassificationAcc)]
