"""Writes the leaderboard, and the scores and report of a cross-validated winner."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from classifiers.auto.cross_validation import HeldOut
from classifiers.auto.planning import Trial, is_fast_enough
from classifiers.auto.scoring import score_logits
from classifiers.auto.workspace import LEADERBOARD, State
from classifiers.checkpoint.store import FINAL
from classifiers.engine.folder import RunFolder
from classifiers.engine.setup.resolve import Resolved
from classifiers.outputs import run_output
from classifiers.reporting.leaderboard import add_to_report
from classifiers.reporting.report import write_report
from classifiers.tasks import Predictions, task_named, task_type
from classifiers.utils.files import write_json

logger = logging.getLogger(__name__)


def score_held_out(held_out: HeldOut, data: Resolved) -> Predictions:
    """All ranks must call it."""
    logits = held_out.logits(task_named(data.card.task, data.card.targets))
    return score_logits(data.card, data.train.dataset, np.array(held_out.indices), logits)


def write_cross_validated(
    folder: RunFolder, predictions: Predictions, folds: int, data: Resolved
) -> None:
    """Writes the files of an evaluation. There are no heatmaps: the model knows every image."""
    card, train = data.card, data.train
    results = predictions.summary() | {"dataset": str(train), "num_left_out": 0}
    results |= predictions.details() | {"task": card.task, "root": train.dataset.catalog.base}
    results |= {"weights": FINAL, "end_of_training": True, "num_folds": folds}
    predictions.write(run_output(folder.path / "predictions.csv"))
    write_json(run_output(folder.path / "eval.json"), results)
    write_report(folder.path, results, folder.read_metrics(), predictions, train.dataset)


def write_leaderboard(folder: RunFolder, state: State) -> dict[str, Any]:
    """Writes leaderboard.json and adds it to the report. Returns the winner's row."""
    scores = folder.read_scores()
    task = task_type(scores["task"])
    rows = [{**row, "metric": task.best_metric} for row in _rows(folder, state, task.best_metric)]
    write_json(run_output(folder.path / LEADERBOARD), rows)
    add_to_report(folder.path / "report.html", rows, task)
    return rows[0]


def _rows(folder: RunFolder, state: State, metric: str) -> Iterator[dict[str, Any]]:
    plan, work, scores = state.plan, state.work, folder.read_scores()
    assert plan and work
    shares = [line["trained_share"] for line in folder.read_metrics() if "trained_share" in line]
    share = shares[-1] if shares else 1
    method = (
        "frozen" if share == 0 else plan.method if share == 1 else f"{plan.method} and averaged"
    )
    yield _describe(plan.trial) | {
        "method": method,
        "status": "winner",
        "score": scores.get(metric),
        "first_score": None,
        "loss": scores.get("loss"),
        "num_images": scores.get("num_images"),
        "scored_on": "cross-validation" if "num_folds" in scores else "validation",
    }
    for trials, status in ((state.finalists, "finalist"), (state.dropped, "dropped")):
        for trial in sorted(trials, key=lambda trial: (-trial.num_images, trial.loss)):
            is_slow = not is_fast_enough(trial, work.max_ms)
            role = "teacher" if trial == plan.teacher else "too slow" if is_slow else status
            yield _describe(trial) | {"status": role}
    blank = dict.fromkeys(_describe(plan.trial))
    for network, reason in state.skipped.items():
        yield blank | {"network": network, "status": "skipped", "reason": reason}


def _describe(trial: Trial) -> dict[str, Any]:
    return {
        "network": trial.network,
        "image_size": trial.size,
        "method": "frozen",
        "score": trial.score,
        "first_score": trial.first_score,
        "loss": None if trial.score is None else trial.loss,
        "num_images": trial.num_images,
        "scored_on": "training",
        "latency_ms": round(trial.latency_ms, 2),
        "parameters": trial.parameters,
    }
