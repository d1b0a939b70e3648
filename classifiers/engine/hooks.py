"""What happens between steps. `do_train` lists the hooks in the order they need."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter

from classifiers.checkpoint import CheckpointStore
from classifiers.config import target_of
from classifiers.data import TrainLoader
from classifiers.device.distributed import gather_all, start_maximum
from classifiers.engine.datasets import identify
from classifiers.engine.folder import RunFolder
from classifiers.engine.inference import Tester
from classifiers.engine.length import Length
from classifiers.engine.progress import ProgressWriter
from classifiers.engine.signals import Stopped, StopRequest
from classifiers.engine.trainer import Meter, Trainer
from classifiers.errors import require
from classifiers.evaluation import ClassificationAcc
from classifiers.evaluation.report import write_report
from classifiers.files import explain_write_errors
from classifiers.solver import MovingAverage

logger = logging.getLogger(__name__)
_LOGGED_AS = {"loss": "val_loss", "ema_loss": "ema_val_loss"}  # beside the training loss
_SCORES = ("accuracy", "top5_accuracy", "balanced_accuracy", "val_loss")


class Hook(HookBase):
    trainer: Trainer


class LearningRate(Hook):
    """Keeps no state, unlike detectron2's, so a resumed run follows today's config."""

    def __init__(self, multiplier: Callable[[float], float] | None) -> None:
        self.multiplier = multiplier

    def before_train(self) -> None:
        self._base = [group["lr"] for group in self.trainer.optimizer.param_groups]
        self._set(max(self.trainer.start_iter - 1, 0))  # pending hooks may save the last step again

    def before_step(self) -> None:
        self._set(self.trainer.iter)

    def _set(self, iteration: int) -> None:
        factor = self.multiplier(iteration / self.trainer.max_iter) if self.multiplier else 1
        for group, base in zip(self.trainer.optimizer.param_groups, self._base):
            group["lr"] = base * factor


class Averaging(Hook):
    def __init__(self, average: MovingAverage, period: int) -> None:
        self.average, self.period = average, period

    def after_step(self) -> None:
        # Pending hooks run again after a resume, and that step is in the average already.
        if (
            self.trainer.iter + 1
        ) % self.period == 0 and self.trainer.iter >= self.trainer.start_iter:
            self.average.update(self.trainer.net)

    def state_dict(self) -> dict[str, int]:
        return {"updates": self.average.updates}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.average.updates = state["updates"]


class Checkpoints(Hook):
    """Saves each period and at the end. `facts` are the keys that stay the same all run."""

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

    def content(self, status: str) -> dict[str, Any]:
        """`status`: `hooks_pending` amid the hooks of a step, `running` after them, `finished`."""
        self.trainer.check_weights()
        return self.facts | {
            "model": self.trainer.net.state_dict(),
            "ema": self.average.model.state_dict() if self.average else None,
            "trainer": self.trainer.state_dict(),
            "iteration": self.trainer.iter,
            "status": status,
        }

    def save(self, status: str = "running") -> Path | None:
        """`check_losses` must have run since the last step."""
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
        if is_last and comm.is_main_process():
            path = self.store.save(self.content("finished"), final=True)
            logger.info(f"Finished. The final weights are in {path}")


class Evaluation(Hook):
    """Evaluates each period and at the end, keeps the best weights, and may end the run early."""

    def __init__(
        self,
        tester: Tester,
        checkpoints: Checkpoints,
        period: int | None,
        metric: str,
        patience: int | None,
    ) -> None:
        self.tester, self.checkpoints, self.period = tester, checkpoints, period
        self.metric, self.patience = _LOGGED_AS.get(metric, metric), patience
        self.data = identify(tester.loader).get("fingerprint")
        if target_of(tester.evaluator) is ClassificationAcc:  # then a mistake can show at once
            prefixes = ["", "ema_"] if checkpoints.average else [""]
            self._check_metric([prefix + name for prefix in prefixes for name in _SCORES])
        self.best: float | None = None
        self.best_iteration, self.since_best = -1, 0

    def after_step(self) -> None:
        trainer, average = self.trainer, self.checkpoints.average
        if not (trainer.is_last or self.checkpoints.length.is_due(trainer.iter, self.period)):
            return
        trainer.check_losses()
        trainer.check_weights()
        try:
            ema = average.model if average else None
            scores = _scalars(self.tester(trainer.net, ema, iteration=trainer.iter))
            self._check_metric(scores)
        except Stopped as stop:
            raise _stop(stop, self.checkpoints, "hooks_pending") from None
        except Exception:
            with contextlib.suppress(Exception):  # a failed evaluation need not cost the training
                self.checkpoints.save("hooks_pending")
            raise
        trainer.evaluated = True
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        trainer.storage.put_scalars(**finite, smoothing_hint=False)
        if self.metric in scores:
            self._rank(scores)

    def _check_metric(self, names: Collection[str]) -> None:
        """Another evaluator may lack the default, and then there is just no best model."""
        require(
            self.metric in names or (self.metric == "accuracy" and not self.patience),
            f"train.best_metric is {self.metric!r}, but evaluation gives {', '.join(names)}.",
        )

    def _rank(self, scores: dict[str, float]) -> None:
        score, sign = scores[self.metric], -1 if "loss" in self.metric else 1
        if math.isfinite(score) and (self.best is None or sign * score > sign * self.best):
            self.best, self.best_iteration, self.since_best = score, self.trainer.iter, 0
            if comm.is_main_process():
                self.checkpoints.store.save_best(self.checkpoints.content("hooks_pending"))
        elif self.best_iteration != self.trainer.iter:
            self.since_best += 1
        if self.is_out_of_patience:
            logger.info(
                f"Stopping early: {self.since_best} evaluations without a better {self.metric}"
            )
            self.trainer.is_last = True
        if self.trainer.is_last and self.best is not None:
            where = f"iteration {self.best_iteration}, in model_best.pth"
            logger.info(f"The best {self.metric} was {self.best:.4f} ({where})")

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.since_best >= self.patience

    def state_dict(self) -> dict[str, Any]:
        keys = ("metric", "data", "best", "best_iteration", "since_best")
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["data"] != self.data:
            logger.warning("The validation dataset has changed, so the best score starts again.")
        elif state["metric"] == self.metric:
            self.best, self.since_best = state["best"], state["since_best"]
            self.best_iteration = state["best_iteration"]


def _scalars(results: dict[str, Any]) -> dict[str, float]:
    flat = flatten_results_dict(results).items()
    return {_LOGGED_AS.get(k, k): value for k, value in flat if isinstance(value, int | float)}


class Logging(Hook):
    """Writes one line each period, and one for each step that has an evaluation."""

    _STEPS_TO_JUDGE_WAITING = 50

    def __init__(self, folder: Path, length: Length, period: int) -> None:
        self.folder, self.length, self.period = folder, length, period
        self._writers: list[EventWriter] = []
        self._progress: ProgressWriter | None = None
        self._written = self._first = Meter()
        self._warned = False

    def before_train(self) -> None:
        if comm.is_main_process():
            start = self.trainer.start_iter
            self._progress = ProgressWriter(self.length, start)
            with explain_write_errors(self.folder):
                self._writers = [
                    self._progress,
                    JSONWriter(str(self.folder / "metrics.json")),
                    TensorboardXWriter(str(self.folder), purge_step=start or None),
                ]

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.evaluated or trainer.is_last or (trainer.iter + 1) % self.period == 0:
            scalars = trainer.take_losses() | {"lr": trainer.lr} | self._speed()
            trainer.storage.put_scalars(**scalars, smoothing_hint=False)
            if isinstance(trainer.data_loader, TrainLoader):
                trainer.data_loader.unreadable.share()
            with explain_write_errors(self.folder / "metrics.json"):
                for writer in self._writers:
                    writer.write()
        if self._progress:
            self._progress.advance(trainer.iter + 1)

    def _speed(self) -> dict[str, float]:
        now = dataclasses.replace(self.trainer.meter)
        recent, steady, self._written = now - self._written, now - self._first, now
        self._first = self._first if self._first.steps else now  # the first period is warm-up
        if not recent.steps:
            return {"eta_seconds": 0.0}
        if steady.steps >= self._STEPS_TO_JUDGE_WAITING and not self._warned:
            self._warned = (share := steady.data_seconds / steady.seconds) > 0.5
            if self._warned:
                logger.warning(
                    f"Training waits for data {share:.0%} of the time. Try more workers, a packed "
                    "dataset or dataloader.pipeline=gpu; tools/benchmark_loader.py measures them."
                )
        steps_left = self.trainer.max_iter - self.trainer.iter - 1
        return {
            "time": recent.seconds / recent.steps,
            "data_time": recent.data_seconds / recent.steps,
            "images_per_second": recent.images / recent.seconds,
            "eta_seconds": steps_left * steady.seconds / steady.steps,
        }

    def after_train(self) -> None:
        for writer in self._writers:
            with contextlib.suppress(OSError):
                writer.close()


class Report(Hook):
    """Comes before the final checkpoint, so that a finished run always has its report."""

    def __init__(self, folder: RunFolder, tester: Tester | None) -> None:
        self.folder, self.tester = folder, tester

    def after_step(self) -> None:
        if self.trainer.is_last and comm.is_main_process():
            if self.tester:
                self.tester.report(self.folder.read_metrics())
            else:
                write_report(self.folder.path, {}, self.folder.read_metrics(), None, None)


class StopOnSignal(Hook):
    """The ranks vote at each step and read the result at the next, so that none has to wait."""

    def __init__(self, request: StopRequest, checkpoints: Checkpoints) -> None:
        self.request, self.checkpoints = request, checkpoints
        self._vote: Callable[[], list[int]] = lambda: [0]

    def after_step(self) -> None:
        (signal,) = self._vote() if comm.get_world_size() > 1 else [self.request.number]
        if self.trainer.is_last:
            return
        if signal:
            self.trainer.check_losses()
            raise _stop(Stopped(signal), self.checkpoints, "running")
        self._vote = start_maximum(self.request.number)


def _stop(stop: Stopped, checkpoints: Checkpoints, status: str) -> Stopped:
    stop.saved = gather_all(str(checkpoints.save(status)))[0]  # no rank leaves before it is saved
    return stop
