"""`calibrate` fits a checkpoint's probabilities, thresholds and prediction intervals."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from classifiers.api.isolation import isolated
from classifiers.outputs import Place, claim_model

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from classifiers.config.overrides import Overrides
    from classifiers.deploy.write_calibrated import Calibrated


def calibrate_checkpoint(
    checkpoint: Place,
    root: Place,
    output: Place | None = None,
    *,
    aim: str | None = None,
    classes: Sequence[str] | str = (),
    coverage: float | str | None = None,
    split: str | None = None,
    config_file: Place | DictConfig | None = None,
    overrides: Overrides = (),
    ema: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    **keys: Any,
) -> Calibrated:
    """Fits a temperature, and thresholds if there is an `aim`, and writes a new checkpoint.

    For a number, it fits a prediction interval instead. Several outputs are each fitted separately.

    Args:
        checkpoint: the model to calibrate.
        root: a labelled dataset, with images that the model was not trained on.
        output: the new checkpoint. By default it is `NAME_calibrated.pth`, beside `checkpoint`.
        aim: `f1`, or a minimum precision or recall such as `precision=0.95`. The minimum then
            holds on new images with 90% confidence.
        classes: the classes that get a threshold. By default, all of them do. Among several
            outputs, a class is named `COLUMN=CLASS`, and a 0/1 column by its own name.
        coverage: the share of new images whose true number is to lie within its interval. The
            default is 0.9.
        split: the split to use. By default it is the one that evaluation would use.
        config_file, overrides: needed only for a custom network or transform.
        ema: calibrate the EMA weights instead of the live ones.
        device: where the model runs.
        overwrite: replace the file at `output`. This is needed even for an earlier calibration.
        keys: options of the dataset, such as `label_column`.

    Returns:
        The path of the new checkpoint, its calibration and the change in scores.

    Raises:
        UserError: for invalid arguments or data, or if the aim or the coverage cannot be reached.
    """
    source = Path(checkpoint)
    path = Path(output) if output else source.with_name(f"{source.stem}_calibrated.pth")
    inputs = [file for file in (checkpoint, config_file) if isinstance(file, str | os.PathLike)]
    claim_model(path, overwrite, inputs)
    # Imported here, so that a refusal does not wait for torch.
    from classifiers.deploy.write_calibrated import write_calibrated

    names = [classes] if isinstance(classes, str) else classes
    model_options = dict(config_file=config_file, overrides=overrides, ema=ema, device=device)
    return write_calibrated(
        checkpoint, model_options, root, split, keys, aim, names, coverage, path, overwrite
    )


calibrate = isolated(calibrate_checkpoint)
