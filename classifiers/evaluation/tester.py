"""Scoring a run's models, and the files that this leaves in its folder."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluators
from torch import nn

from classifiers.checkpoint import ModelCard
from classifiers.config import build
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.distributed import on_main
from classifiers.evaluation.accuracy import RESULTS, ClassificationAcc, ours_among
from classifiers.evaluation.features import Cached
from classifiers.evaluation.loop import evaluate
from classifiers.evaluation.metrics import details
from classifiers.evaluation.predictions import Scored
from classifiers.evaluation.preview import View
from classifiers.evaluation.report import few_views, write_report
from classifiers.files import write_json
from classifiers.outputs import claim, is_ours, set_aside

logger = logging.getLogger(__name__)
PROBABILITIES = "probabilities.csv"


class Tester:
    """`evaluator` is the config of one evaluator, or of a list.

    Attributes:
        score_names: what an evaluation gives, if that is known beforehand.
    """

    def __init__(
        self,
        split: Split,
        evaluator: Any,
        card: ModelCard,
        folder: Path,
        precision: Precision,
        stop_signal: Callable[[], int],
    ) -> None:
        self.split, self.card, self.folder = split, card, folder
        self._evaluator, self._precision, self._stop_signal = evaluator, precision, stop_signal
        self._predictions: Scored | None = None
        self._model: nn.Module | None = None  # that gave them
        self._written: dict[str, Any] = {}
        first, ours = self._new_evaluator()  # so that a mistake in it shows before training
        if ours and ours.probabilities:
            on_main(lambda: claim_probabilities(folder))
        self._flips = bool(ours and ours.flip_averaging)
        self._titles = dict(RESULTS[card.task].TITLES)
        self.score_names = (*self._titles, "loss") if type(first) is ClassificationAcc else ()
        if card.calibration:
            logger.info(f"Calibrated: {card.calibration}")
        if split.trained_on is not None and split.trained_on.any():
            logger.warning(
                f"{split.trained_on.sum():,} of the {len(split.trained_on):,} images to score are "
                "training images, so the scores will be too good."
            )

    @property
    def predictions(self) -> Scored | None:
        """Of the latest evaluation."""
        return self._predictions

    def _new_evaluator(self) -> tuple[Any, ClassificationAcc | None]:
        """The evaluator, and ours if it is among its parts."""
        evaluator = build(self._evaluator)
        if not hasattr(evaluator, "process"):
            evaluator = DatasetEvaluators(list(evaluator))
        ours = ours_among(evaluator)
        for part in ours:
            part.classes = part.classes or list(self.card.class_names or ())
            part.task = getattr(part, "task", None) or self.card.task
            part.calibration = self.card.calibration or part.calibration
        return evaluator, next(iter(ours), None)

    def score(self, model: nn.Module, ema: nn.Module | None = None) -> dict[str, Any]:
        """All ranks must call it. The results of `ema` come under `ema_*`."""
        of_ema = {} if ema is None else self._score_one(ema)
        counts = ("num_images", "num_unreadable")
        results = self._score_one(model) | {
            f"ema_{k}": v for k, v in of_ema.items() if k not in counts
        }
        found, expected = self._predictions, self.split.size
        if found and expected not in (None, len(found) + len(found.unreadable)):
            logger.warning(
                f"The test loader gave {len(found):,} images of {expected:,}, so the "
                "scores are not the dataset's. classifiers.build_data_loader gives each image once."
            )
        logger.info(f"Evaluation: {_describe(results, self._titles)}")
        return results

    def _score_one(self, model: nn.Module) -> dict[str, Any]:
        evaluator, ours = self._new_evaluator()
        options: dict[str, Any] = dict(precision=self._precision, stop_signal=self._stop_signal)
        results = evaluate(model, self.split.loader, evaluator, **options)
        self._predictions = ours.predictions if ours else None
        self._model = model.model if isinstance(model, Cached) else model
        return results

    def write(self, results: dict[str, Any]) -> None:
        """Writes eval.json and the tables for the latest evaluation. Only rank 0 calls it."""
        self._written = results | {"dataset": str(self.split), "task": self.card.task}
        if self.split.catalog is not None:
            self._written["root"] = self.split.catalog.base
        if self._flips:
            self._written["flip_averaging"] = True
        if self.card.calibration and self._predictions:  # another evaluator does not apply it
            self._written["calibration"] = str(self.card.calibration)
        if found := self._predictions:
            if self.split.trained_on is not None:
                found.trained_on = self.split.trained_on[found.indices]
                self._written["num_trained_on"] = int(found.trained_on.sum())
            self._written |= details(found)
            found.write(self.folder / "predictions.csv")
        write_probabilities(self.folder, found)
        write_json(self.folder / "eval.json", self._written)

    def report(
        self,
        metrics: Sequence[dict[str, float]],
        training: Sequence[View] = (),
        heatmaps: bool = True,
    ) -> None:
        """Writes the page for the latest evaluation. Only rank 0 calls it."""
        found, dataset = self._predictions, self.split.dataset
        seen = {"training": list(training), "evaluation": few_views(self.split, self.card)}
        model = self._model if heatmaps else None
        page = write_report(self.folder, self._written, metrics, found, dataset, seen, model)
        logger.info(f"Report: {page}")


def claim_probabilities(folder: Path) -> None:
    """Apart from the other results: the name is the user's own, unless this file is asked for."""
    claim(
        {folder / PROBABILITIES: "probabilities"}, False, advice="Move it or set train.output_dir."
    )


def write_probabilities(folder: Path, found: Scored | None) -> None:
    """If they were kept. An earlier file would not match the other results."""
    if found and found.odds_of:
        found.write_probabilities(folder / PROBABILITIES)
    elif is_ours(folder / PROBABILITIES, "probabilities"):
        set_aside(folder, [folder / PROBABILITIES])


def _describe(results: dict[str, Any], titles: dict[str, str]) -> str:
    if not {*titles, "loss", "num_images", "num_unreadable"} <= results.keys():
        return str(results)

    def scores(prefix: str) -> str:
        shares = (f"{title} {results[prefix + key]:.2%}" for key, title in list(titles.items())[:2])
        return f"{', '.join(shares)}, loss {results[prefix + 'loss']:.4f}"

    text = f"{scores('')} on {results['num_images']:,} images"
    if results["num_unreadable"]:
        text += f" ({results['num_unreadable']:,} more are unreadable)"
    return text + (f"; EMA weights: {scores('ema_')}" if "ema_loss" in results else "")
