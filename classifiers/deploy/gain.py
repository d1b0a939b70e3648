"""Calibrates one output that has classes, and measures the improvement."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from classifiers.checkpoint import Calibration
from classifiers.deploy.promise import Promise, promise_of
from classifiers.evaluation import ClassificationAcc
from classifiers.solver.calibration import Calibrator
from classifiers.solver.heads import FOLDS
from classifiers.tasks import Classification
from classifiers.tasks.metrics import Counts
from classifiers.utils.errors import require, some_of

logger = logging.getLogger(__name__)
_FEW, _CLASSES_SHOWN = 20, 20


@dataclass(frozen=True)
class Gain:
    """The scores before and after calibration. Those after it are cross-validated.

    Attributes:
        num_images: the number of images that were scored.
        before, after: the scores by name.
        per_class: for each class with a threshold, that threshold and the resulting precision and
            recall.
        promise: for a precision or recall aim, the counts that confirm it. In that case the
            decisions are not cross-validated: they use the final thresholds, on the images that
            those were chosen on.
    """

    num_images: int
    before: dict[str, float]
    after: dict[str, float]
    per_class: dict[str, tuple[float, float, float]]
    promise: Promise | None = None

    def __str__(self) -> str:
        which = "with the first two rows " if self.promise else ""
        lines = [f"On {self.num_images:,} images, {which}cross-validated in {FOLDS} folds:"]
        lines.append(f"  {'':26}{'before':>8}{'after':>9}")
        for name, value in self.before.items():
            form = ".4f" if name == "loss" else ".2%"
            lines.append(f"  {name:26}{value:8{form}}{self.after[name]:9{form}}")
        if self.promise:
            return "\n".join([*lines, str(self.promise)])
        worst = sorted(self.per_class.items(), key=lambda item: min(item[1][1:]))[:_CLASSES_SHOWN]
        lines += ["  threshold  precision   recall  class"] if worst else []
        lines += ["  {1:9.4f}{2:11.1%}{3:9.1%}  {0}".format(name, *row) for name, row in worst]
        if more := len(self.per_class) - len(worst):
            lines.append(f"  and {more:,} classes that do better")
        return "\n".join(lines)


def truth_of(task: Classification, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Returns the labels as a mask of images x classes, or as 0, 1 and NaN if some are unknown."""
    soft = task.soft(task.encode(labels, logits), logits)
    return soft if soft.isnan().any() else soft.bool()


def calibrate_classes(
    calibrator: Calibrator,
    classes: Sequence[str],
    logits: torch.Tensor,
    labels: torch.Tensor,
    groups: np.ndarray | None,
) -> tuple[Calibration, Gain]:
    """Fits a temperature and thresholds. Each image must have at least one known label."""
    task, aim, promise = calibrator.task, calibrator.aim, None
    truth = truth_of(task, labels, logits)
    _check_classes(calibrator, truth, classes)
    if aim and aim.level:
        fitted = calibrator.fit(logits, truth, groups)
        thresholds: Any = fitted.thresholds
        evidence = calibrator.evidence(logits / fitted.temperature, truth, groups)
        promise = promise_of(evidence, aim, {n: thresholds[n] for n in calibrator.classes}, classes)
        # Four fifths of the images might not confirm the aim, so the thresholds are not refitted.
        held_out, _ = Calibrator(task).cross_validate(logits, truth, groups)
        decisions = task.decisions(task.probabilities(logits / fitted.temperature), thresholds)
    else:
        fitted = calibrator.fit(logits, truth)
        held_out, decisions = calibrator.cross_validate(logits, truth, groups)

    thresholded = [n for n, limit in enumerate(fitted.thresholds or ()) if limit is not None]
    default_decisions = task.decisions(task.probabilities(logits))
    before, after = (
        _probability_scores(task, classes, z, labels)
        | _decision_scores(task, mask, truth, thresholded)
        for z, mask in ((logits, default_decisions), (held_out, decisions))
    )
    counts = _known_counts(decisions, truth)
    rows: Any = zip(fitted.thresholds or (), counts.precision.tolist(), counts.recall.tolist())
    per_class = {name: row for name, row in zip(classes, rows) if row[0] is not None}
    return fitted, Gain(len(logits), before, after, per_class, promise)


def _check_classes(calibrator: Calibrator, truth: torch.Tensor, classes: Sequence[str]) -> None:
    """Refuses or warns about classes that have too few images for a threshold."""
    if not calibrator.aim:
        return
    sizes, others = (truth == 1).sum(0), (truth == 0).sum(0)
    lacking = [classes[n] for n in calibrator.classes if not (sizes[n] and others[n])]
    reason = "A threshold needs images both with and without its class"
    require(
        not lacking or (calibrator.aim.level is None and len(lacking) < len(calibrator.classes)),
        lambda say: f"{reason}, and the dataset lacks them for {some_of(lacking)}. Add such "
        f"images, or name other classes with {say.classes}.",
    )
    if lacking:
        logger.warning(f"{reason}. These get none: {some_of(lacking)}.")
    few = [classes[n] for n in calibrator.classes if 0 < sizes[n] < _FEW]
    if few and calibrator.aim.level is None:
        logger.warning(f"Thresholds from fewer than {_FEW} images are rough: {some_of(few)}.")


def _probability_scores(
    task: Classification, classes: Sequence[str], logits: torch.Tensor, labels: torch.Tensor
) -> dict[str, float]:
    evaluator = ClassificationAcc(classes, task.name)
    evaluator.process((None, labels), logits)
    loss = evaluator.evaluate()["loss"]
    return {"loss": loss, "calibration error": evaluator.predictions.details()["calibration_error"]}


def _known_counts(decisions: torch.Tensor, truth: torch.Tensor) -> Counts:
    return Counts.of_masks(decisions & ~truth.isnan(), truth == 1)


def _decision_scores(
    task: Classification, decisions: torch.Tensor, truth: torch.Tensor, aimed: list[int]
) -> dict[str, float]:
    """Scores the decisions. Precision, recall and F1 are averaged over the `aimed` classes."""
    if not aimed:
        return {}
    counts = _known_counts(decisions, truth)
    is_right = (decisions == truth) | truth.isnan()
    means = (float(score[aimed].mean()) for score in (counts.precision, counts.recall, counts.f1))
    names = (f"mean {n}" if len(aimed) > 1 else n for n in ("precision", "recall", "F1"))
    shares = {
        task.predictions_type.SHARE_CORRECT.replace("_", " "): is_right.all(1),
        "images given no class": ~decisions.any(1),
    }
    if truth.shape[1] == 1:  # a single 0/1 column, for which "no class" is an ordinary answer
        shares = {"accuracy": is_right}
    return dict(zip(names, means)) | {k: float(v.double().mean()) for k, v in shares.items()}
