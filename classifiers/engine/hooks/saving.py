"""Hooks that save the run: periodically, and when asked to stop."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from classifiers.checkpoint import CheckpointStore
from classifiers.device.distributed import gather_all, on_main, start_maximum, wait_for_all
from classifiers.engine.folder import RunFolder
from classifiers.engine.launch.signals import StopRequest
from classifiers.engine.setup.length import Length
from classifiers.engine.trainer import Hook
from classifiers.solver import MovingAverage
from classifiers.utils.errors import Stopped

logger = logging.getLogger(__name__)


class Begin(Hook):
    """Clears the folder for a new run, but only after the run's first step has succeeded."""

    def __init__(self, folder: RunFolder, config: str) -> None:
        self.folder, self.config = folder, config

    def after_step(self) -> None:
        if self.trainer.iter == 0:
            if on_main(self.folder.holds_run):
                self.trainer.check_losses()
            on_main(lambda: self.folder.begin(self.config))


class Checkpoints(Hook):
    """Saves a checkpoint each period and at the end.

    Attributes:
        facts: the model card and the run's record, which every checkpoint holds.
    """

    def __init__(
        self,
        store: CheckpointStore,
        length: Length,
        period: int | None,
        facts: dict[str, Any],
        average: MovingAverage | None,
    ) -> None:
        self.store, self.length, self.period = store, length, period
        self.facts, self.average = facts, average
        self._saved: tuple[int, Path] | None = None

    def weights(self) -> dict[str, Any]:
        self.trainer.check_weights()
        return {
            "model": self.trainer.net.state_dict(),
            "ema": self.average.model.state_dict() if self.average else None,
            "iteration": self.trainer.iter,
        }

    def content(self, status: str) -> dict[str, Any]:
        """Everything that a checkpoint holds. `Progress` describes the values of `status`."""
        progress = {"trainer": self.trainer.state_dict(), "status": status}
        return self.facts | self.weights() | progress

    def save(self, status: str = "running") -> Path | None:
        """Saves this step's checkpoint once. `check_losses` must have run since the step."""
        if not comm.is_main_process():
            return None
        if not self._saved or self._saved[0] != self.trainer.iter:
            self._saved = self.trainer.iter, self.store.save(self.content(status))
        return self._saved[1]

    def after_step(self) -> None:
        is_last = self.trainer.is_last
        is_due = self.length.is_due(self.trainer.iter, self.period)
        if is_due or is_last:
            self.trainer.check_losses()
        if is_due:
            self.save("finished" if is_last else "running")
            wait_for_all()
        if is_last and comm.is_main_process():
            path = self.store.save(self.content("finished"), final=True)
            logger.info(f"Finished. The final weights are in {path}")


class StopOnSignal(Hook):
    """Saves and stops once any rank has received a signal.

    The ranks vote at each step and read the result at the next one, so that none has to wait.
    """

    def __init__(self, request: StopRequest, checkpoints: Checkpoints) -> None:
        self.request, self.checkpoints = request, checkpoints
        self._vote: Callable[[], list[int]] = lambda: [0]

    def after_step(self) -> None:
        (signal,) = self._vote() if comm.get_world_size() > 1 else [self.request.number]
        if self.trainer.is_last:
            return
        if signal:
            self.trainer.check_losses()
            raise save_and_stop(Stopped(signal), self.checkpoints, "running")
        self._vote = start_maximum(self.request.number)


def save_and_stop(stop: Stopped, checkpoints: Checkpoints, status: str) -> Stopped:
    """Saves a checkpoint and records its path in `stop`, for the caller to raise."""
    stop.saved = gather_all(str(checkpoints.save(status)))[0]  # no rank leaves before it is saved
    return stop
