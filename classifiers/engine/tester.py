"""Evaluates a run's models, and writes eval.json, the tables of predictions and the report."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluators
from torch import nn

from classifiers.checkpoint import ModelCard
from classifiers.config import build
from classifiers.data.datasets.leaks import count_divided_groups
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.distributed import on_main
from classifiers.evaluation.accuracy import ClassificationAcc, builtin_evaluators
from classifiers.evaluation.loop import evaluate
from classifiers.evaluation.remarks import describe_outputs, describe_scores, overlap_remarks
from classifiers.inference.feature_cache import Cached
from classifiers.outputs import RUN_FILE, claim, entry_of, has_content, run_output, set_aside
from classifiers.reporting.preview import View
from classifiers.reporting.report import few_views, write_report
from classifiers.tasks import Classification, Predictions, task_named
from classifiers.utils.errors import require
from classifiers.utils.files import write_json

logger = logging.getLogger(__name__)
PROBABILITIES = "probabilities.csv"
_FIRST_COLUMNS = b"path,label,"


class Tester:
    """Evaluates models on the validation split, and writes the results to a run's folder.

    Args:
        evaluator: the config of one evaluator, or of a list of them.
        open_test: returns the dataset's `test` split, if it has one besides `split`.

    Attributes:
        score_names: the names of the scores, if they are known before an evaluation.
    """

    def __init__(
        self,
        split: Split,
        evaluator: Any,
        card: ModelCard,
        folder: Path,
        precision: Precision,
        stop_signal: Callable[[], int],
        open_test: Callable[[], Split | None] = lambda: None,
    ) -> None:
        self.split, self.card, self.folder = split, card, folder
        self._evaluator, self._precision, self._stop_signal = evaluator, precision, stop_signal
        self._open_test, self._overlap = open_test, functools.cache(_overlap_with_training)
        self._predictions: Predictions | None = None
        self._model: nn.Module | None = None  # that gave them
        self._written: dict[str, Any] = {}
        first, builtin = self._new_evaluator()  # so that a mistake in it shows before training
        task = task_named(card.task, card.targets)
        if builtin and builtin.probabilities:
            require(
                any(isinstance(part.task, Classification) for part in task.parts),
                "The model predicts only numbers, which have no probabilities. Remove "
                "dataloader.evaluator.probabilities=true.",
            )
            on_main(lambda: claim_probabilities(folder))
        self._flips = bool(builtin and builtin.flip_averaging)
        self.predictions_type = task.predictions_type
        titles = self.predictions_type.titles_for(card.targets)
        self.score_names = (*titles, "loss") if type(first) is ClassificationAcc else ()
        if card.calibration:
            logger.info(f"Calibrated: {card.calibration}")

    @property
    def predictions(self) -> Predictions | None:
        """The predictions of the latest evaluation."""
        return self._predictions

    def _new_evaluator(self) -> tuple[Any, ClassificationAcc | None]:
        """Builds the evaluator. Also returns its `ClassificationAcc`, if it includes one."""
        evaluator = build(self._evaluator)
        if not hasattr(evaluator, "process"):
            evaluator = DatasetEvaluators(list(evaluator))
        builtin = builtin_evaluators(evaluator)
        for part in builtin:
            part.classes = part.classes or list(self.card.class_names or ())
            part.task = getattr(part, "task", None) or self.card.task
            part.targets = part.targets or self.card.targets
            part.calibration = self.card.calibration or part.calibration
        return evaluator, next(iter(builtin), None)

    def score(self, model: nn.Module, ema: nn.Module | None = None) -> dict[str, Any]:
        """Returns the scores, with those of `ema` under `ema_*`. All ranks must call it."""
        results, self._predictions = self._score(self.split, "Evaluation:", model, ema)
        self._model = model.model if isinstance(model, Cached) else model
        return results

    def score_test(self, model: nn.Module, ema: nn.Module | None = None) -> dict[str, Any]:
        """Scores the `test` split, if there is one. All ranks must call it.

        Returns:
            The entry `test` of eval.json, or `test_not_scored` with the reason, or nothing.
        """
        try:
            if not (split := self._open_test()):
                return {}
            split.place(self._precision.device)
            results, predictions = self._score(split, "Test split:", model, ema)
            return {"test": self._with_details(results, split, predictions)}
        except Exception as error:  # such as missing labels, and no reason to lose a finished run
            logger.info(f"Test split: not scored. {error}")
            return {"test_not_scored": str(error)}

    def _score(
        self, split: Split, title: str, model: nn.Module, ema: nn.Module | None
    ) -> tuple[dict[str, Any], Predictions | None]:
        ema_results = {} if ema is None else self._score_one(split, ema)[0]
        results, predictions = self._score_one(split, model)
        counts = ("num_images", "num_unreadable")
        results |= {f"ema_{key}": value for key, value in ema_results.items() if key not in counts}
        if predictions and split.size is not None:
            count = len(predictions) + len(predictions.unreadable)
            require(
                count == split.size,
                f"dataloader.test gave {count:,} images, but its dataset has {split.size:,}, so "
                "the scores would not be the dataset's. Use classifiers.build_data_loader with "
                "training=False, which gives each image once. To score a part, give it a Subset.",
            )
        remarks = overlap_remarks(self._overlap(split))
        logger.info(
            "; ".join([f"{title} {describe_scores(results, self.predictions_type)}", *remarks])
        )
        for line in describe_outputs(results, self.predictions_type):
            logger.info(line)
        return results, predictions

    def _score_one(
        self, split: Split, model: nn.Module
    ) -> tuple[dict[str, Any], Predictions | None]:
        evaluator, builtin = self._new_evaluator()
        options: dict[str, Any] = dict(precision=self._precision, stop_signal=self._stop_signal)
        results = evaluate(model, split.loader, evaluator, **options)
        return results, builtin.predictions if builtin else None

    def _with_details(
        self, results: dict[str, Any], split: Split, predictions: Predictions | None
    ) -> dict[str, Any]:
        """All that eval.json says about the scores of one split."""
        content = results | {"dataset": str(split)} | self._overlap(split)
        if predictions:
            if split.trained_on is not None:
                predictions.trained_on = split.trained_on[predictions.indices]
                content["num_trained_on"] = int(predictions.trained_on.sum())
            content |= predictions.details()
        return content

    def write(self, results: dict[str, Any]) -> None:
        """Writes eval.json and the tables for the latest evaluation. Only rank 0 calls it."""
        predictions = self._predictions
        self._written = self._with_details(results, self.split, predictions)
        self._written["task"] = self.card.task
        if self.split.catalog is not None:
            self._written["root"] = self.split.catalog.base
        if self._flips:
            self._written["flip_averaging"] = True
        if self.card.calibration and predictions:  # another evaluator does not apply it
            self._written["calibration"] = str(self.card.calibration)
        if predictions:
            predictions.write(run_output(self.folder / "predictions.csv"))
        write_probabilities(self.folder, predictions)
        self.add({})

    def add(self, entries: Mapping[str, Any]) -> None:
        """Adds to the eval.json of the latest evaluation. Only rank 0 calls it."""
        self._written |= entries
        write_json(run_output(self.folder / "eval.json"), self._written)

    def report(
        self,
        metrics: Sequence[dict[str, float]],
        training: Sequence[View] = (),
        heatmaps: bool = True,
    ) -> None:
        """Writes the page for the latest evaluation. Only rank 0 calls it."""
        predictions, dataset = self._predictions, self.split.dataset
        views = {"training": list(training), "evaluation": few_views(self.split, self.card)}
        model = self._model if heatmaps else None
        contents = self._written, metrics, predictions, dataset, views, model, self.card.calibration
        page = write_report(self.folder, *contents)
        logger.info(f"Report: {page}")


def _overlap_with_training(split: Split) -> dict[str, int]:
    counts = {
        "num_left_out": split.num_left_out,
        "num_divided_groups": count_divided_groups(split.dataset),
    }
    if split.trained_on is not None:
        counts["num_trained_on"] = int(split.trained_on.sum())
    return counts


def is_of_eval_only(results: Mapping[str, Any]) -> bool:
    """Whether `--eval-only` wrote this eval.json, which may then be of other weights or images."""
    return "weights" in results and not results.get("end_of_training")


def holds_probabilities(folder: Path) -> bool:
    """Whether `probabilities.csv` is a result of the run in `folder`, edited or not.

    Earlier releases kept no record, so beside their scores the file's first columns must show it.
    """
    if not has_content(file := folder / PROBABILITIES):
        return False
    if entry := entry_of(file):
        return entry.kind == RUN_FILE
    predictions = folder / "predictions.csv"
    if not has_content(predictions) or entry_of(predictions):
        return False
    with open(file, "rb") as stream:
        return stream.read(len(_FIRST_COLUMNS)) == _FIRST_COLUMNS


def claim_probabilities(folder: Path) -> None:
    """Claims probabilities.csv. Only a run that was asked to write that file does so."""
    advice = "Move it or set train.output_dir."
    claim({folder / PROBABILITIES: RUN_FILE}, holds_probabilities(folder), advice=advice)


def write_probabilities(folder: Path, predictions: Predictions | None) -> None:
    """Writes probabilities.csv if they were kept, or else sets an outdated file aside."""
    if predictions and predictions.log_odds_of:
        predictions.write_probabilities(run_output(folder / PROBABILITIES))
    elif holds_probabilities(folder):
        set_aside(folder, [folder / PROBABILITIES])
