"""Hooks that score the model, and report on it."""

import contextlib
import logging
import math
import re
from collections.abc import Collection
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

from classifiers.checkpoint import ModelCard
from classifiers.checkpoint.store import BEST
from classifiers.engine.folder import RunFolder
from classifiers.engine.hooks.saving import Checkpoints, save_and_stop
from classifiers.engine.trainer import Hook
from classifiers.errors import Stopped, require
from classifiers.evaluation.features import with_cache
from classifiers.evaluation.report import few_views, write_report
from classifiers.evaluation.tester import Tester
from classifiers.modeling.tasks import task_named
from classifiers.outputs import set_aside

logger = logging.getLogger(__name__)
_LOGGED_AS = {"loss": "val_loss", "ema_loss": "ema_val_loss"}  # beside the training loss


class Evaluation(Hook):
    """Evaluates each period and at the end, keeps the best weights, and may end the run early.

    Args:
        lower_is_better: by default, true for a metric with `loss` or `err` in its name.
    """

    def __init__(
        self,
        tester: Tester,
        checkpoints: Checkpoints,
        period: int | None,
        metric: str,
        patience: int | None,
        lower_is_better: bool | None = None,
    ) -> None:
        self.tester, self.checkpoints, self.period = tester, checkpoints, period
        self.metric, self.patience = _LOGGED_AS.get(metric, metric), patience
        by_name = bool(re.search(r"loss|(^|[^a-z])err(or)?s?($|[^a-z])", metric))
        self.lower_is_better = by_name if lower_is_better is None else lower_is_better
        self._default_metric = task_named(tester.card.task).best_metric
        self.data = tester.split.record.fingerprint
        if names := tester.score_names:  # then a mistake can show at once
            names += tuple(f"ema_{name}" for name in names if checkpoints.average)
            self._check_metric([_LOGGED_AS.get(name, name) for name in names])
        self.best: float | None = None
        self.best_iteration, self.since_best = -1, 0
        self.last_ranked = -1  # a resumed run may score that iteration again
        self.best_scores: dict[str, float] = {}  # all of those of `model_best.pth`
        self.chose_best = False  # whether that file was chosen by this metric, on this data

    def before_train(self) -> None:
        best = "lowest" if self.lower_is_better else "highest"
        if self.checkpoints.length.trains:
            logger.info(f"Best model: the one with the {best} {self.metric}")

    def after_step(self) -> None:
        trainer, average = self.trainer, self.checkpoints.average
        length = self.checkpoints.length
        is_start = length.is_start(trainer.iter)
        if not (is_start or trainer.is_last or length.is_due(trainer.iter, self.period)):
            return
        trainer.check_losses()
        trainer.check_weights()
        try:
            models = [trainer.net, *([average.model] if average else [])]
            results = self.tester.score(*(map(with_cache, models) if is_start else models))
            scores = _scalars(results)
            if comm.is_main_process():
                self.tester.write(results | {"iteration": trainer.iter})
            self._check_metric(scores)
        except Stopped as stop:
            raise save_and_stop(stop, self.checkpoints, "hooks_pending") from None
        except Exception:
            with contextlib.suppress(Exception):  # a failed evaluation need not cost the training
                self.checkpoints.save("hooks_pending")
            raise
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        trainer.storage.put_scalars(**finite, smoothing_hint=False)
        if self.metric in scores:
            self._rank(scores)

    def _check_metric(self, names: Collection[str]) -> None:
        """Another evaluator may lack the default, and then there is just no best model."""
        require(
            self.metric in names or (self.metric == self._default_metric and not self.patience),
            f"train.best_metric is {self.metric!r}, but evaluation gives {', '.join(names)}.",
        )

    def _rank(self, scores: dict[str, float]) -> None:
        score, sign = scores[self.metric], -1 if self.lower_is_better else 1
        if math.isfinite(score) and (self.best is None or sign * score > sign * self.best):
            self.best, self.best_iteration, self.since_best = score, self.trainer.iter, 0
            self.best_scores = {k: value for k, value in scores.items() if math.isfinite(value)}
            replaces_own, self.chose_best, store = self.chose_best, True, self.checkpoints.store
            if comm.is_main_process():
                set_aside(store.folder, [] if replaces_own else [store.folder / BEST])
                store.save_best(self.checkpoints.content("hooks_pending"))
        elif self.trainer.iter not in (self.best_iteration, self.last_ranked):
            self.since_best, self.last_ranked = self.since_best + 1, self.trainer.iter
        if self.is_out_of_patience:
            logger.info(
                f"Stopping early: {self.since_best} evaluations without a better {self.metric}"
            )
            self.trainer.max_iter = self.trainer.iter + 1
        if self.trainer.is_last and self.best is not None and self.checkpoints.length.trains:
            where = f"iteration {self.best_iteration}, in model_best.pth"
            logger.info(f"The best {self.metric} was {self.best:.4f} ({where})")

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.since_best >= self.patience

    def state_dict(self) -> dict[str, Any]:
        keys = ["metric", "lower_is_better", "data", "best", "best_iteration", "since_best"]
        keys += ["best_scores", "chose_best", "last_ranked"]
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        was_lower = state.get("lower_is_better", "loss" in state["metric"])  # as in release 0.1
        if state["data"] != self.data:
            logger.warning("The validation dataset has changed, so the best score starts again.")
            return
        self.best_iteration, self.last_ranked = (
            state["best_iteration"],
            state.get("last_ranked", -1),
        )
        self.best_scores = state.get("best_scores", {})
        if (state["metric"], was_lower) == (self.metric, self.lower_is_better):
            self.best, self.since_best = state["best"], state["since_best"]
            self.chose_best = state.get("chose_best", self.best is not None)
        else:  # the best model so far has to be beaten by the new metric too
            self.best = self.best_scores.get(self.metric)


def _scalars(results: dict[str, Any]) -> dict[str, float]:
    flat = flatten_results_dict(results).items()
    return {_LOGGED_AS.get(k, k): value for k, value in flat if isinstance(value, int | float)}


class Report(Hook):
    """Comes before the final checkpoint, so that a finished run always has its report."""

    def __init__(
        self,
        folder: RunFolder,
        tester: Tester | None,
        card: ModelCard | None = None,
        heatmaps: bool = True,
    ) -> None:
        self.folder, self.tester, self.card, self.heatmaps = folder, tester, card, heatmaps

    def after_step(self) -> None:
        if self.trainer.is_last and comm.is_main_process():
            views = few_views(self.trainer.split, self.card, self.trainer.net) if self.card else []
            if self.tester:
                self.tester.report(self.folder.read_metrics(), views, self.heatmaps)
            else:
                metrics = self.folder.read_metrics()
                write_report(self.folder.path, {}, metrics, None, None, {"training": views})
