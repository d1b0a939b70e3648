"""Hooks that evaluate the model and write the report."""

import contextlib
import logging
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from torch import nn

from classifiers.checkpoint import ModelCard
from classifiers.checkpoint.store import BEST, FINAL
from classifiers.device.distributed import wait_for_all
from classifiers.engine.folder import RunFolder
from classifiers.engine.hooks.saving import Checkpoints, save_and_stop
from classifiers.engine.tester import Tester
from classifiers.engine.trainer import Hook
from classifiers.evaluation.remarks import progress_figures
from classifiers.inference.feature_cache import with_cache
from classifiers.outputs import set_aside
from classifiers.reporting.report import few_views, write_report
from classifiers.tasks import task_type
from classifiers.tasks.metrics import format_selected
from classifiers.utils.errors import Stopped, require

logger = logging.getLogger(__name__)
_LOGGED_AS = {"loss": "val_loss", "ema_loss": "ema_val_loss"}  # beside the training loss


class Evaluation(Hook):
    """Evaluates each period and at the end, keeps the best weights, and may end the run early.

    Args:
        lower_is_better: by default, true for a built-in metric that measures an error, and for
            a custom one with `loss` or `err` in its name.

    Attributes:
        final_features: if set, the last evaluation caches its features in this folder.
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
        kind = tester.predictions_type
        if metric.removeprefix("ema_") in kind.titles_for(tester.card.targets):
            by_name = kind.is_lower_better(metric)
        else:
            by_name = bool(re.search(r"loss|(^|[^a-z])err(or)?s?($|[^a-z])", metric))
        self.lower_is_better = by_name if lower_is_better is None else lower_is_better
        self._default_metric = task_type(tester.card.task).best_metric
        self.data = tester.split.record.fingerprint
        if names := tester.score_names:  # check the metric before training if possible
            names += tuple(f"ema_{name}" for name in names if checkpoints.average)
            self._check_metric([_LOGGED_AS.get(name, name) for name in names])
        self.final_features: Path | None = None
        self.best: float | None = None
        self.best_iteration, self.since_best = -1, 0
        self.last_ranked = -1  # a resumed run may score that iteration again
        self.best_scores: dict[str, float] = {}  # all scores of model_best.pth
        self.chose_best = False  # whether that file was chosen by this metric, on this data
        self.latest: tuple[int, dict[str, float]] = -1, {}  # this job's last iteration and scores
        self.progress_figures: list[str] = []  # the latest scores, for the progress line

    def before_train(self) -> None:
        best = "lowest" if self.lower_is_better else "highest"
        if self.checkpoints.length.trains:
            logger.info(f"Best model: the one with the {best} {self.metric}")

    def after_step(self) -> None:
        trainer, length = self.trainer, self.checkpoints.length
        is_start = length.is_start(trainer.iter)
        if not (is_start or trainer.is_last or length.is_evaluation_due(trainer.iter, self.period)):
            return
        trainer.check_losses()
        trainer.check_weights()
        with _saving_on_failure(self.checkpoints):
            results = self.tester.score(*self.models())
            scores = _scalars(results)
            if comm.is_main_process():
                self.tester.write(results | {"iteration": trainer.iter})
            self._check_metric(scores)
        self.latest = trainer.iter, scores
        self.progress_figures = progress_figures(results, self.tester.predictions_type, self.metric)
        finite = {name: value for name, value in scores.items() if math.isfinite(value)}
        trainer.storage.put_scalars(**finite, smoothing_hint=False)
        if self.metric in scores:
            self._rank(scores)
        wait_for_all()  # rank 0 has been writing files

    def models(self) -> list[nn.Module]:
        """The live weights, and then their moving average if there is one."""
        average = self.checkpoints.average
        models = [self.trainer.net, *([average.model] if average else [])]
        if self.checkpoints.length.is_start(self.trainer.iter):
            return list(map(with_cache, models))
        if self.final_features and self.trainer.is_last:
            return [with_cache(model, self.final_features) for model in models]
        return models

    def _check_metric(self, names: Collection[str]) -> None:
        """Raises for an unknown metric. A custom evaluator may lack the default one."""
        require(
            self.metric in names or (self.metric == self._default_metric and not self.patience),
            f"train.best_metric is {self.metric!r}, but evaluation gives {', '.join(names)}.",
        )

    def _rank(self, scores: dict[str, float]) -> None:
        """Saves model_best.pth if these scores are the best so far, and applies early stopping."""
        score, sign = scores[self.metric], -1 if self.lower_is_better else 1
        if math.isfinite(score) and (self.best is None or sign * score > sign * self.best):
            self.best, self.best_iteration, self.since_best = score, self.trainer.iter, 0
            self.best_scores = {k: value for k, value in scores.items() if math.isfinite(value)}
            replaces_our_best, self.chose_best, store = (
                self.chose_best,
                True,
                self.checkpoints.store,
            )
            if comm.is_main_process():
                set_aside(store.folder, [] if replaces_our_best else [store.folder / BEST])
                store.save_best(self.checkpoints.content("hooks_pending"))
        elif self.trainer.iter not in (self.best_iteration, self.last_ranked):
            self.since_best, self.last_ranked = self.since_best + 1, self.trainer.iter
        if self.is_out_of_patience:
            logger.info(
                f"Stopping early: {self.since_best} evaluations without a better {self.metric}"
            )
            self.trainer.max_iter = self.trainer.iter + 1

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.since_best >= self.patience

    def state_dict(self) -> dict[str, Any]:
        keys = ["metric", "lower_is_better", "data", "best", "best_iteration", "since_best"]
        keys += ["best_scores", "chose_best", "last_ranked"]
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        was_lower = state["lower_is_better"]
        if state["data"] != self.data:
            logger.warning("The validation dataset has changed, so the best score starts again.")
            return
        self.best_iteration, self.last_ranked = (
            state["best_iteration"],
            state["last_ranked"],
        )
        self.best_scores = state["best_scores"]
        if (state["metric"], was_lower) == (self.metric, self.lower_is_better):
            self.best, self.since_best = state["best"], state["since_best"]
            self.chose_best = state["chose_best"]
        else:  # the best model so far has to be beaten by the new metric too
            self.best = self.best_scores.get(self.metric)


class FinalEvaluation(Hook):
    """Makes sure that eval.json describes model_final.pth, and scores the `test` split.

    It follows every hook that may end the run, so that none can select weights by the test
    score.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation

    def after_step(self) -> None:
        evaluation, tester = self.evaluation, self.evaluation.tester
        if not self.trainer.is_last:
            return
        if evaluation.latest[0] != self.trainer.iter:  # a later hook has ended the run
            evaluation.after_step()
        with _saving_on_failure(evaluation.checkpoints):
            entries = tester.score_test(*evaluation.models())
            entries |= {"weights": FINAL, "end_of_training": True} | self._compare_with_best()
            if comm.is_main_process():
                tester.add(entries)

    def _compare_with_best(self) -> dict[str, Any]:
        """The entry `selected_best` of eval.json, if earlier weights validated better."""
        evaluation = self.evaluation
        metric, best, iteration = evaluation.metric, evaluation.best, evaluation.best_iteration
        if best is None or not evaluation.checkpoints.length.trains:
            return {}
        final = evaluation.latest[1].get(metric, math.nan)
        best_text, final_text = format_selected(best), format_selected(final)
        if final == best:
            logger.info(f"The best {metric}, {best_text}, is that of {FINAL}")
            return {}
        logger.info(
            f"The scores are those of {FINAL}, whose {metric} in validation is {final_text}. "
            f"The best {metric} was {best_text} (in {BEST}), but that figure is optimistic: "
            "it was selected on the same images."
        )
        selected = {"weights": BEST, "iteration": iteration, "metric": metric, "score": best}
        return {"selected_best": selected | {"final_score": final}}


@contextlib.contextmanager
def _saving_on_failure(checkpoints: Checkpoints) -> Iterator[None]:
    """Saves a checkpoint if an evaluation is stopped or fails, so that no training is lost."""
    try:
        yield
    except Stopped as stop:
        raise save_and_stop(stop, checkpoints, "hooks_pending") from None
    except Exception:
        with contextlib.suppress(Exception):
            checkpoints.save("hooks_pending")
        raise


def _scalars(results: dict[str, Any]) -> dict[str, float]:
    flat = flatten_results_dict(results).items()
    return {_LOGGED_AS.get(k, k): value for k, value in flat if isinstance(value, int | float)}


class Report(Hook):
    """Writes report.html. It precedes the final checkpoint, so a finished run always has one."""

    def __init__(
        self, folder: RunFolder, tester: Tester | None, card: ModelCard, heatmaps: bool
    ) -> None:
        self.folder, self.tester, self.card, self.heatmaps = folder, tester, card, heatmaps

    def after_step(self) -> None:
        if self.trainer.is_last and comm.is_main_process():
            views = few_views(self.trainer.split, self.card, self.trainer.net)
            if self.tester:
                self.tester.report(self.folder.read_metrics(), views, self.heatmaps)
            else:
                metrics = self.folder.read_metrics()
                write_report(self.folder.path, {}, metrics, None, None, {"training": views})
