"""Hooks that set the learning rate, skip steps and update the moving average of the weights."""

from collections.abc import Callable, Iterable

from classifiers.engine.trainer import Hook
from classifiers.solver import MovingAverage


class LearningRate(Hook):
    """Sets the learning rate before each step.

    Unlike detectron2's hook it keeps no state, so a resumed run follows the current config.

    Args:
        keep_start: give the first step a rate of 0, so that the initial weights are evaluated.
    """

    def __init__(
        self, multiplier: Callable[[float], float] | None, keep_start: bool = False
    ) -> None:
        self.multiplier, self.keep_start = multiplier, keep_start

    def before_train(self) -> None:
        self._base = [group["lr"] for group in self.trainer.optimizer.param_groups]
        self._set(max(self.trainer.start_iter - 1, 0))  # pending hooks may save the last step again

    def before_step(self) -> None:
        self._set(self.trainer.iter)

    def _set(self, iteration: int) -> None:
        factor = self.multiplier(iteration / self.trainer.max_iter) if self.multiplier else 1
        factor = 0 if self.keep_start and iteration == 0 else factor
        for group, base in zip(self.trainer.optimizer.param_groups, self._base):
            group["lr"] = base * factor


class SkipSteps(Hook):
    """Leaves out some steps. The schedules and the order of the data go on as if they had run."""

    def __init__(self, steps: Iterable[int]) -> None:
        self.steps = set(steps)

    def before_step(self) -> None:
        self.trainer.skips_step = self.trainer.iter > 0 and self.trainer.iter in self.steps


class Averaging(Hook):
    """Updates the exponential moving average (EMA) of the weights every `period` steps."""

    def __init__(self, average: MovingAverage, period: int) -> None:
        self.average, self.period = average, period

    def after_step(self) -> None:
        # Pending hooks run again after a resume, and that step is in the average already.
        is_new = self.trainer.iter >= self.trainer.start_iter
        if is_new and (self.trainer.iter + 1) % self.period == 0:
            self.average.update(self.trainer.net)

    def state_dict(self) -> dict[str, int]:
        return {"updates": self.average.updates}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.average.updates = state["updates"]
