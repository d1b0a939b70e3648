"""Calibrates a checkpoint on a labelled dataset, and writes the result as a new checkpoint."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from classifiers.checkpoint import Calibration, write_checkpoint
from classifiers.checkpoint.sharing import shareable_card, shareable_history
from classifiers.data.datasets.intensity import require_known_range
from classifiers.data.splits import inputs_of
from classifiers.deploy.calibrate import OutputGains, calibrate, request_for
from classifiers.deploy.gain import Gain
from classifiers.deploy.intervals import Intervals
from classifiers.deploy.labelled import open_labelled
from classifiers.deploy.predictor import Predictor
from classifiers.outputs import Place, claim_model
from classifiers.solver.aims import Aim
from classifiers.solver.intervals import parse_coverage
from classifiers.utils.logs import log_to_console


@dataclass(frozen=True, repr=False)
class Calibrated:
    """The result of `calibrate`: the new checkpoint, its calibration and the change in scores.

    For a number, `gain` describes its intervals. For several outputs, it has an item for each.
    """

    path: Path
    calibration: Calibration
    gain: Gain | Intervals | OutputGains

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"{self.gain}\nWrote {self.path}: {self.calibration}."


def write_calibrated(
    checkpoint: Place,
    model_options: dict[str, Any],
    root: Place,
    split: str | None,
    keys: dict[str, Any],
    aim: str | None,
    classes: Sequence[str],
    coverage: float | str | None,
    path: Path,
    overwrite: bool,
) -> Calibrated:
    """Does the work of `classifiers.calibrate`. `model_options` are arguments of `Predictor`."""
    parsed_aim = None if aim is None else Aim.parse(aim)
    parsed_coverage = None if coverage is None else parse_coverage(coverage)
    intensity_range = keys.pop("intensity_range", None)
    predictor = Predictor(checkpoint, **model_options, intensity_range=intensity_range)
    request = request_for(predictor, parsed_aim, classes, parsed_coverage)
    restored = predictor.restored
    with log_to_console():
        images, _ = open_labelled(restored, os.fspath(root), keys, split)
        images.log("Images")
        claim_model(path, overwrite, *inputs_of(images))
        if intensity_range is None:
            require_known_range(images.dataset, "intensity_range")
        calibration, gain = calibrate(predictor, images, request)

    card = dataclasses.replace(shareable_card(restored.card), calibration=calibration)
    content = {
        "calibrated": True,
        **card.to_dict(),
        "model": restored.model.state_dict(),
        "ema": None,
    }
    content |= {"known": vars(restored.ood_features)} if restored.ood_features else {}
    write_checkpoint(path, content | shareable_history(restored.run, restored.earlier_datasets))
    return Calibrated(path, calibration, gain)
