"""The hook that says when a finished run has not learnt, and what to change."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np
from detectron2.utils import comm

from classifiers.engine.folder import RunFolder
from classifiers.engine.trainer import Hook
from classifiers.evaluation.predictions import Scored
from classifiers.evaluation.tester import Tester

logger = logging.getLogger(__name__)
_LOWER_RATE = "Try a tenth of optimizer.lr"


class Advice(Hook):
    """Comes after `Logging`, whose lines it reads."""

    def __init__(self, folder: RunFolder, tester: Tester | None) -> None:
        self.folder, self.tester = folder, tester

    def after_step(self) -> None:
        if self.trainer.is_last and comm.is_main_process():
            found = self.tester.predictions if self.tester else None
            for text in troubles(self.folder.read_metrics(), found):
                logger.warning(text)


def troubles(metrics: Sequence[dict[str, float]], found: Scored | None) -> Iterator[str]:
    if found:
        title, score, chance = found.against_chance()
        luck = 2 * math.sqrt(chance * (1 - chance) / len(found))
        if chance < 1 and score <= chance + min(max(luck, chance / 10), (1 - chance) / 3):
            yield (
                f"The run ended near chance: its {title} is {score:.1%}, and guessing gives "
                f"{chance:.1%}. {_LOWER_RATE}, more train.epochs, or the fewshot recipe. "
                "`classifiers preview` shows whether the images and their labels match."
            )
    training, validation = (
        [line[key] for line in metrics if key in line and line.get("lr")]
        for key in ("total_loss", "val_loss")
    )
    if rise := _rise(training, 1.25):
        yield f"The training loss rose {rise}. {_LOWER_RATE}, or set train.clip_grad_norm=1."
    elif rise := _rise(validation, 1.5):
        yield (
            f"The validation loss rose {rise}, so the model overfits. Use model_best.pth, or try "
            "fewer train.epochs, more images, or stronger augmentation."
        )


def _rise(losses: list[float], factor: float) -> str:
    """In words, if the last third is that much above the lowest of the others."""
    if len(losses) < 3:
        return ""
    *earlier, last = (float(part.mean()) for part in np.array_split(np.array(losses), 3))
    lowest = min(earlier)
    return f"from {lowest:.3g} to {last:.3g}" if last > factor * lowest + 0.05 else ""
