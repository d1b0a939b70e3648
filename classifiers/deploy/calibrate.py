"""Fitting a `Calibration` on a dataset, and what it gains there."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from classifiers.checkpoint import Calibration
from classifiers.data.splits import Split
from classifiers.deploy.predictor import Predictor
from classifiers.errors import require, some_of
from classifiers.evaluation import ClassificationAcc
from classifiers.evaluation.metrics import details
from classifiers.evaluation.passes import groups_at, readable_batches
from classifiers.modeling.tasks import Task, task_named
from classifiers.solver.calibration import Aim, Calibrator
from classifiers.solver.heads import FOLDS

logger = logging.getLogger(__name__)
MAX_LOGITS = 100_000_000  # images x classes
_FEWEST, _FEW, _CLASSES_SHOWN = 2 * FOLDS, 20, 20


@dataclass(frozen=True)
class Gain:
    """Scores before and after. Those after are of images that their calibration never saw.

    Attributes:
        per_class: the threshold, and the precision and recall after, of each class that has one.
    """

    num_images: int
    before: dict[str, float]
    after: dict[str, float]
    per_class: dict[str, tuple[float, float, float]]

    def __str__(self) -> str:
        lines = [f"On {self.num_images:,} images, cross-validated in {FOLDS} folds:"]
        lines.append(f"  {'':26}{'before':>8}{'after':>9}")
        for name, value in self.before.items():
            form = ".4f" if name == "loss" else ".2%"
            lines.append(f"  {name:26}{value:8{form}}{self.after[name]:9{form}}")
        worst = sorted(self.per_class.items(), key=lambda item: min(item[1][1:]))[:_CLASSES_SHOWN]
        lines += ["  threshold  precision   recall  class"] if worst else []
        lines += ["  {1:9.4f}{2:11.1%}{3:9.1%}  {0}".format(name, *row) for name, row in worst]
        if more := len(self.per_class) - len(worst):
            lines.append(f"  and {more:,} classes that do better")
        return "\n".join(lines)


def calibrator_for(predictor: Predictor, aim: Aim | None, names: Sequence[str]) -> Calibrator:
    task = task_named(predictor.task)
    require(predictor.classes, "The checkpoint names no classes to match the dataset's with.")
    require(aim or not names, "--class needs an --aim, such as f1 or recall=0.95.")
    require(
        not (aim and aim.score == "recall" and task.is_exclusive) or len(set(names)) == 1,
        "With one label an image, one class's recall is gained at the cost of the others'. Name "
        f"that class with --class, one of {some_of(predictor.classes)}.",
    )
    numbers: Any = sorted(set(map(predictor.number_of, names or predictor.classes)), key=str)
    return Calibrator(task, aim, numbers)


def calibrate(
    predictor: Predictor, split: Split, calibrator: Calibrator
) -> tuple[Calibration, Gain]:
    """Any calibration that the model has plays no part."""
    classes, task = predictor.classes, calibrator.task
    require(
        len(split.dataset) * len(classes) <= MAX_LOGITS,
        f"Calibration takes up to {MAX_LOGITS // len(classes):,} images of {len(classes):,} "
        f"classes, unlike {split}. Give a part of them, such as with folds=10.",
    )
    indices, logits, labels = _logits(predictor, split)
    truth = task.soft(task.targets(labels, logits), logits).bool()
    fitted = calibrator.fit(logits, truth)
    held_out, decisions = calibrator.cross_validate(logits, truth, groups_at(split, indices))

    aimed = [n for n, limit in enumerate(fitted.thresholds or ()) if limit is not None]
    _check_thresholds(
        calibrator, fitted, task.probabilities(logits / fitted.temperature), truth, classes
    )
    usual = task.decisions(task.probabilities(logits))
    before, after = (
        _probability_scores(predictor, z, labels) | _decision_scores(task, mask, truth, aimed)
        for z, mask in ((logits, usual), (held_out, decisions))
    )
    rows: Any = zip(
        fitted.thresholds or (), *(s.tolist() for s in _per_class(decisions, truth)[:2])
    )
    per_class = {name: row for name, row in zip(classes, rows) if row[0] is not None}
    return fitted, Gain(len(logits), before, after, per_class)


def _logits(predictor: Predictor, split: Split) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
    parts = []
    split.place(predictor.device)
    with torch.no_grad():
        for batch in readable_batches(split.loader, np.arange(len(split.dataset)), "calibrating"):
            logits = predictor.model(batch)[:, : len(predictor.classes)].float().cpu()
            require(logits.isfinite().all(), "The model's output is not finite for some images.")
            parts.append((batch.indices, logits, batch[1].cpu()))
    count = sum(len(part[0]) for part in parts)
    require(
        count >= _FEWEST,
        f"Calibration needs at least {_FEWEST} readable images, but there are {count} in {split}.",
    )
    indices, logits, labels = zip(*parts)
    return np.concatenate(indices), torch.cat(logits), torch.cat(labels)


def _check_thresholds(
    calibrator: Calibrator,
    fitted: Calibration,
    probabilities: torch.Tensor,
    truth: torch.Tensor,
    classes: Sequence[str],
) -> None:
    if not (calibrator.aim and fitted.thresholds):
        return
    aim, sizes, limits = calibrator.aim, truth.sum(0), fitted.thresholds
    aimed = [n for n in calibrator.classes if limits[n] is not None]
    absent = some_of([classes[n] for n in calibrator.classes if limits[n] is None])
    reason = "A threshold needs images both with and without its class"
    require(aimed, f"{reason}, and the dataset lacks them for {absent}.")
    if absent:
        logger.warning(f"{reason}. These get none: {absent}.")
    if few := [classes[n] for n in aimed if sizes[n] < _FEW]:
        logger.warning(f"Thresholds from fewer than {_FEW} images are rough: {some_of(few)}.")
    if aim.level:
        precision, recall, _ = _per_class(calibrator.task.decisions(probabilities, limits), truth)
        reached = precision if aim.score == "precision" else recall
        if missed := [classes[n] for n in aimed if reached[n] < aim.level]:
            logger.warning(f"No threshold reaches {aim} for {some_of(missed)}. Each has its best.")


def _per_class(decisions: torch.Tensor, truth: torch.Tensor) -> list[torch.Tensor]:
    """Precision, recall and F1. 0 / 0 counts as 0."""
    hits, claims, sizes = (mask.sum(0).double() for mask in (decisions & truth, decisions, truth))
    return [(hits / total).nan_to_num() for total in (claims, sizes, (claims + sizes) / 2)]


def _probability_scores(
    predictor: Predictor, logits: torch.Tensor, labels: torch.Tensor
) -> dict[str, float]:
    evaluator = ClassificationAcc(predictor.classes, predictor.task)
    evaluator.process((None, labels), logits)
    loss = evaluator.evaluate()["loss"]
    return {"loss": loss, "calibration error": details(evaluator.predictions)["calibration_error"]}


def _decision_scores(
    task: Task, decisions: torch.Tensor, truth: torch.Tensor, aimed: list[int]
) -> dict[str, float]:
    """The first three are means over the `aimed` classes."""
    if not aimed:
        return {}
    means = (float(score[aimed].mean()) for score in _per_class(decisions, truth))
    names = (f"mean {n}" if len(aimed) > 1 else n for n in ("precision", "recall", "F1"))
    shares = {
        "accuracy" if task.is_exclusive else "exact match": (decisions == truth).all(1),
        "images given no class": ~decisions.any(1),
    }
    return dict(zip(names, means)) | {k: float(v.double().mean()) for k, v in shares.items()}
