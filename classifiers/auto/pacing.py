"""Keeps a training run on time, when its steps take longer than planned."""

import math
import time
from typing import Any

import numpy as np

from classifiers.auto.budget import Budget
from classifiers.device.distributed import on_main
from classifiers.engine.hooks import SkipSteps
from classifiers.utils.sizes import shape_of
from classifiers.utils.validation import Count, validated

_MEMORY = 0.95  # how much of the measured speed is kept from one step to the next
_WARM_UP_STEPS = 3


class Pacing(SkipSteps):
    """Skips evenly spread steps, just enough of them for the last one to end at `deadline`.

    The learning rate and the image size still go through their whole schedules. With `steps` as
    `train.skipped_steps`, an ordinary run gives the same weights.

    Args:
        deadline: in seconds of the budget spent.
    """

    def __init__(self, budget: Budget, deadline: float) -> None:
        super().__init__(())
        self.budget, self.deadline = budget, deadline
        self._seconds = self._work_done = self._credit = 0.0
        self._previous = math.nan

    def before_train(self) -> None:
        transform, count = self.trainer.split.transform, self.trainer.max_iter
        assert transform is not None
        pixels = [math.prod(shape_of(transform.size_at(step / count))) for step in range(count)]
        self._work = np.array(pixels) / max(pixels) + 0.1  # some work is the same at any size
        self._work_left = self._work[::-1].cumsum()[::-1]

    def before_step(self) -> None:
        if on_main(self._must_skip):
            self.steps.add(self.trainer.iter)
        super().before_step()

    def _must_skip(self) -> bool:
        step, now = self.trainer.iter, time.monotonic()
        seconds, self._previous = now - self._previous, now
        steps_done = step - self.trainer.start_iter
        if steps_done > 1:  # the first step is slow
            has_run = step - 1 not in self.steps
            memory = _MEMORY if has_run else 1
            self._seconds = memory * self._seconds + seconds
            self._work_done = memory * self._work_done + has_run * self._work[step - 1]
        if steps_done <= _WARM_UP_STEPS:
            return False
        needed = self._work_left[step] * self._seconds / self._work_done
        self._credit += min(max((self.deadline - self.budget.spent()) / needed, 0), 1)
        if self._credit < 0.5:
            return True
        self._credit -= 1
        return False

    def state_dict(self) -> dict[str, list[int]]:
        return {"steps": sorted(self.steps)}

    def load_state_dict(self, state: Any) -> None:
        name = "The checkpoint is damaged: trainer.hooks.Pacing"
        self.steps = set(validated(dict[str, list[Count]], state, name).get("steps", ()))
