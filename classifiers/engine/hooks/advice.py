"""The hook that says when a finished run has not learnt, and what to change."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from detectron2.utils import comm

from classifiers.engine.folder import RunFolder
from classifiers.engine.tester import Tester
from classifiers.engine.trainer import Hook
from classifiers.tasks import Predictions

logger = logging.getLogger(__name__)
_LOWER_RATE = "Try a tenth of optimizer.lr"


class Advice(Hook):
    """Warns at the end of a run that went badly. It reads what `Logging` wrote, so follows it."""

    def __init__(self, folder: RunFolder, tester: Tester | None) -> None:
        self.folder, self.tester = folder, tester

    def after_step(self) -> None:
        if self.trainer.is_last and comm.is_main_process():
            predictions = self.tester.predictions if self.tester else None
            for text in troubles(self.folder.read_metrics(), predictions):
                logger.warning(text)


def troubles(metrics: Sequence[dict[str, float]], predictions: Predictions | None) -> Iterator[str]:
    """Yields a warning for a score near chance, and for a training or validation loss that rose."""
    if predictions and (evidence := predictions.near_chance()):
        yield (
            f"The run ended near chance: {evidence}. {_LOWER_RATE}, more train.epochs, or the "
            "fewshot recipe. `classifiers preview` shows whether the images and their labels match."
        )
    training, validation = (
        [line[key] for line in metrics if key in line and line.get("lr")]
        for key in ("total_loss", "val_loss")
    )
    if rise := _rise(training, 1.25):
        yield f"The training loss rose {rise}. {_LOWER_RATE}, or set train.clip_grad_norm=1."
    elif rise := _rise(validation, 1.5):
        yield (
            f"The validation loss rose {rise}, so the model overfits. Try fewer train.epochs, "
            "more images, or stronger augmentation. model_best.pth has the best weights on the way."
        )


def _rise(losses: list[float], factor: float) -> str:
    """Describes the rise if the last third's loss is `factor` times the lowest earlier third's."""
    if len(losses) < 3:
        return ""
    *earlier, last = (float(part.mean()) for part in np.array_split(np.array(losses), 3))
    lowest = min(earlier)
    return f"from {lowest:.3g} to {last:.3g}" if last > factor * lowest + 0.05 else ""
