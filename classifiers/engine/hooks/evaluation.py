"""Hooks that score the model, and report on it."""

import contextlib
import logging
import math
from collections.abc import Collection
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

from classifiers.config import target_of
from classifiers.engine.datasets import identify
from classifiers.engine.folder import RunFolder
from classifiers.engine.hooks.saving import Checkpoints, save_and_stop
from classifiers.engine.inference import Tester
from classifiers.engine.signals import Stopped
from classifiers.engine.trainer import Hook
from classifiers.errors import require
from classifiers.evaluation import ClassificationAcc
from classifiers.evaluation.report import write_report

logger = logging.getLogger(__name__)
_LOGGED_AS = {"loss": "val_loss", "ema_loss": "ema_val_loss"}  # beside the training loss
_SCORES = ("accuracy", "top5_accuracy", "balanced_accuracy", "val_loss")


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
            raise save_and_stop(stop, self.checkpoints, "hooks_pending") from None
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
