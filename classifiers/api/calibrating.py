"""`calibrate`: from a checkpoint to one whose probabilities and decisions suit a dataset."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from classifiers.api.guest import as_guest
from classifiers.outputs import Place, claim

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from classifiers.checkpoint import Calibration
    from classifiers.config.overrides import Overrides
    from classifiers.deploy.calibrate import Gain


@dataclass(frozen=True, repr=False)
class Calibrated:
    path: Path
    calibration: Calibration
    gain: Gain

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"{self.gain}\nWrote {self.path}: {self.calibration}."


def calibrate_checkpoint(
    checkpoint: Place,
    root: Place,
    output: Place | None = None,
    *,
    aim: str | None = None,
    classes: Sequence[str] | str = (),
    split: str | None = None,
    config_file: Place | DictConfig | None = None,
    overrides: Overrides = (),
    ema: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    **keys: Any,
) -> Calibrated:
    """Fits a temperature, and thresholds if there is an `aim`, and writes them with the weights.

    Args:
        output: by default, `NAME_calibrated.pth` beside the checkpoint.
        aim: `f1`, or a least precision or recall, such as `precision=0.95`.
        classes: those that get a threshold. By default, all.
        split: by default, the images that evaluation would take.
        keys: of the dataset, such as `label_column`.
    """
    given = Path(checkpoint)
    path = Path(output) if output else given.with_name(f"{given.stem}_calibrated.pth")
    inputs = [file for file in (checkpoint, config_file) if isinstance(file, str | os.PathLike)]
    claim({path: "calibrated checkpoint"}, overwrite, inputs)
    from classifiers.checkpoint import write_checkpoint
    from classifiers.data.sources.opening import scanning_once
    from classifiers.data.splits import inputs_of
    from classifiers.deploy import Predictor
    from classifiers.deploy.calibrate import calibrate, calibrator_for
    from classifiers.deploy.labelled import open_labelled
    from classifiers.logs import log_to_console
    from classifiers.solver.calibration import Aim

    stated = None if aim is None else Aim.parse(aim)
    predictor = Predictor(checkpoint, config_file, overrides, ema=ema, device=device)
    calibrator = calibrator_for(
        predictor, stated, [classes] if isinstance(classes, str) else classes
    )
    restored = predictor.restored
    with log_to_console(), scanning_once():
        images, _ = open_labelled(restored, os.fspath(root), keys, split)
        images.log("Images")
        claim({path: "calibrated checkpoint"}, overwrite, *inputs_of(images))
        fitted, gain = calibrate(predictor, images, calibrator)

    card = dataclasses.replace(restored.card, calibration=fitted)
    content = {
        "calibrated": True,
        **card.to_dict(),
        "model": restored.model.state_dict(),
        "ema": None,
    }
    content |= {"known": vars(restored.known)} if restored.known else {}
    write_checkpoint(path, content | (restored.run.to_dict() if restored.run else {}))
    return Calibrated(path, fitted, gain)


calibrate = as_guest(calibrate_checkpoint)
