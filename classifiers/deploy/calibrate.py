"""Calibrates each of a model's outputs on a labelled dataset."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from classifiers.checkpoint import Calibration
from classifiers.data.splits import Split
from classifiers.deploy.decoding import ClassDecoder, Decoder
from classifiers.deploy.gain import Gain, calibrate_classes
from classifiers.deploy.intervals import Intervals, fit_intervals, require_unseen
from classifiers.deploy.predictor import Predictor
from classifiers.inference.features import groups_at
from classifiers.inference.loop import readable_batches, run_batches
from classifiers.solver.aims import Aim
from classifiers.solver.calibration import Calibrator
from classifiers.solver.heads import FOLDS
from classifiers.solver.intervals import DEFAULT_COVERAGE
from classifiers.utils.errors import require

logger = logging.getLogger(__name__)
MAX_LOGITS = 100_000_000  # images x classes
_FEWEST = 2 * FOLDS


class OutputGains(dict[str, Gain | Intervals]):
    """What calibration found for each of several outputs, by the name of its column."""

    def __str__(self) -> str:
        return "\n\n".join(f"{name}\n{gain}" for name, gain in self.items()) + "\n"


@dataclass(frozen=True)
class Request:
    """What is to be fitted.

    Attributes:
        calibrators: for each output with classes, by its name.
        coverage: of the prediction intervals. It is None if the model predicts no number.
    """

    calibrators: dict[str, Calibrator]
    coverage: float | None


def request_for(
    predictor: Predictor, aim: Aim | None, names: Sequence[str], coverage: float | None
) -> Request:
    """Checks that the aim, the classes that it is for, and the coverage suit the model."""
    outputs = predictor.decoder.outputs
    with_classes = [output for output in outputs if isinstance(output, ClassDecoder)]
    has_numbers = len(with_classes) < len(outputs)
    require(predictor.classes, "The checkpoint names no classes to match the dataset's with.")
    require(
        has_numbers or coverage is None,
        lambda say: f"{say.coverage} is for the prediction intervals of numbers, but this model "
        f"predicts only classes. For thresholds, use {say.aim}.",
    )
    require(
        with_classes or not (aim or names),
        lambda say: f"{say.aim} and {say.classes} are for the thresholds of classes, but this "
        f"model predicts only numbers. For prediction intervals, use {say.coverage}.",
    )
    require(
        aim or not names,
        lambda say: f"{say.classes} needs an {say.aim}, such as f1 or recall=0.95.",
    )
    require(
        not aim or aim.level != 1,
        "No number of images can confirm 100% on new ones. Aim lower, such as at 0.99.",
    )
    every_class = {name for output in with_classes for name in output.names}
    for name in names:
        predictor.number_of(name)  # refuses a name that the model lacks
        require(name in every_class, f"{name!r} is a number, so it cannot have a threshold.")
    aimed, calibrators = set(names) or every_class, {}
    for output in with_classes:
        own = sorted((n for n, name in enumerate(output.names) if name in aimed), key=str)
        if own and aim and aim.score == "recall":
            output.task.check_recall_aim([n for n in names if n in output.names], output.names)
        calibrator = Calibrator(output.task, aim if own else None, own, len(aimed) - len(own))
        calibrators[output.part.name] = calibrator
    return Request(calibrators, (coverage or DEFAULT_COVERAGE) if has_numbers else None)


def calibrate(
    predictor: Predictor, split: Split, request: Request
) -> tuple[Calibration, Gain | Intervals | OutputGains]:
    """Fits a new calibration on `split`, ignoring any that the model already has."""
    classes, outputs = predictor.classes, predictor.decoder.outputs
    require(
        len(split.dataset) * len(classes) <= MAX_LOGITS,
        f"Calibration takes up to {MAX_LOGITS // len(classes):,} images of {len(classes):,} "
        f"classes, unlike {split}. Give a part of them, such as with folds=10.",
    )
    if request.coverage:
        require_unseen(split)
    indices, logits, labels = _logits(predictor, split)
    groups = groups_at(split, indices)
    results = [_fit(output, request, logits, labels, groups) for output in outputs]
    if predictor.decoder in outputs and results[0]:
        return results[0]
    gains = OutputGains({o.part.name: result[1] for o, result in zip(outputs, results) if result})
    require(gains, f"No output has {_FEWEST} known labels in {split}, which calibration needs.")
    calibrations = [result[0] if result else Calibration() for result in results]
    return Calibration.joined(calibrations, [len(output.names) for output in outputs]), gains


def _fit(
    output: Decoder,
    request: Request,
    logits: torch.Tensor,
    labels: torch.Tensor,
    groups: np.ndarray | None,
) -> tuple[Calibration, Gain | Intervals] | None:
    """Calibrates one output, on the images whose label for it is known.

    Returns None for one of several outputs that has too few labels for a temperature.
    """
    part = output.part
    logits, labels = logits[:, part.logits], part.labels_in(labels)
    is_known = ~labels.reshape(len(labels), -1).isnan().all(1)
    if not is_known.all():
        logits, labels = logits[is_known], labels[is_known]
        groups = None if groups is None else groups[is_known.numpy()]
    if not (calibrator := request.calibrators.get(part.name)):
        errors = (part.task.to_units(logits).flatten() - labels.flatten()).abs()
        return fit_intervals(output, errors.numpy(), groups, request.coverage or DEFAULT_COVERAGE)
    if len(logits) >= _FEWEST:
        return calibrate_classes(calibrator, output.names, logits, labels, groups)
    which = "readable images" if part.column is None else f"images whose {part.name} is known"
    problem = f"Calibration needs at least {_FEWEST} {which}, but there are {len(logits)}."
    require(part.column is not None and not calibrator.aim, problem)
    logger.info(f"{problem} That output is left uncalibrated.")
    return None


def _logits(predictor: Predictor, split: Split) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
    parts = []
    split.place(predictor.device)
    batches = readable_batches(split.loader, np.arange(len(split.dataset)), "calibrating")
    for batch, outputs in run_batches(predictor.model, batches):
        logits = outputs[:, : len(predictor.classes)].float().cpu()
        require(logits.isfinite().all(), "The model's output is not finite for some images.")
        parts.append((batch.indices, logits, batch[1].cpu()))
    split.loader.require_readable(split.loader.failed, len(split.dataset))
    require(parts, f"There is no readable image in {split}.")
    indices, logits, labels = zip(*parts)
    return np.concatenate(indices), torch.cat(logits), torch.cat(labels)
