"""Works out the length of a run in steps and in epochs."""

import math
from dataclasses import dataclass, replace
from typing import Any

from classifiers.config import TrainOptions
from classifiers.data.splits import Split
from classifiers.utils.errors import UserError

_PERIOD_WITHOUT_EPOCHS = 5000  # detectron2's default
_DEFAULT_STEPS, _DEFAULT_EPOCHS = 500, (5, 30)
_FEW_SCORED, _LARGE_SHARE, _MOST_EPOCHS_UNSCORED = 100, 0.4, 10


@dataclass(frozen=True)
class Length:
    """The length of a run. An epoch has `samples / batch` steps.

    Attributes:
        samples: the size of the dataset, or None for a loader with no length.
        scores_start: whether the first step leaves the weights unchanged and evaluates them.
        epochs_per_evaluation: how many epochs pass between evaluations by default.
    """

    max_iter: int
    samples: int | None = None
    batch: int = 1
    scores_start: bool = False
    epochs_per_evaluation: int = 1

    @property
    def epochs(self) -> float | None:
        return self.epochs_at(self.max_iter)

    @property
    def trains(self) -> bool:
        """False if the run only evaluates its initial weights."""
        return self.max_iter > 1 or not self.scores_start

    def epochs_at(self, steps: int) -> float | None:
        return steps * self.batch / self.samples if self.samples else None

    def is_start(self, iteration: int) -> bool:
        return self.scores_start and iteration == 0

    def is_due(self, iteration: int, period: int | None) -> bool:
        """Whether a period ends with this iteration. A period of None is an epoch; 0 is never."""
        steps = iteration + 1
        if period is None and self.samples:
            epoch = -(-steps * self.batch // self.samples)
            return epoch * self.samples // self.batch == steps
        period = _PERIOD_WITHOUT_EPOCHS if period is None else period
        return period > 0 and steps % period == 0

    def is_evaluation_due(self, iteration: int, period: int | None) -> bool:
        """Like `is_due`, but a period of None is `epochs_per_evaluation` epochs."""
        if period is None and self.samples:
            epoch = -(-(iteration + 1) * self.batch // self.samples)
            if epoch % self.epochs_per_evaluation:
                return False
        return self.is_due(iteration, period)

    def with_validation(self, num_images: int | None) -> "Length":
        """Spaces out the evaluations, if one after each epoch would take much of the run's time.

        They then come after each third of the run, or every ten epochs if that is more often.
        """
        if (num_images or 0) <= max(_FEW_SCORED, _LARGE_SHARE * (self.samples or math.inf)):
            return self
        third = max(math.ceil(round(self.epochs or 0) / 3), 1)
        return replace(self, epochs_per_evaluation=min(third, _MOST_EPOCHS_UNSCORED))


def run_length(loader: Any, options: TrainOptions) -> Length:
    """Uses `max_iter` or `epochs`. The default is about 500 steps, within 5 to 30 epochs."""
    split = Split(loader)
    samples, batch = (
        (loader.order.size, loader.total_batch_size) if split.can_seek else (split.num_batches, 1)
    )
    scores_start = bool(options.score_start or options.epochs == 0)
    if options.max_iter or options.epochs == 0:
        return Length(options.max_iter or 1, samples, batch, scores_start)
    if not samples:
        raise UserError("dataloader.train has no length, so it has no epochs. Set train.max_iter.")
    fewest, most = _DEFAULT_EPOCHS
    epochs = options.epochs or min(max(math.ceil(_DEFAULT_STEPS * batch / samples), fewest), most)
    return Length(max(1, int(epochs * samples // batch)), samples, batch, scores_start)
