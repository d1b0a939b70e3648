"""Runs a cross-validation: it trains each fold as an ordinary run, then pools the predictions."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from omegaconf import DictConfig

from classifiers.checkpoint import open_checkpoint
from classifiers.checkpoint.store import FINAL
from classifiers.config import build
from classifiers.data.index.catalog import SPLITS, TRAIN
from classifiers.data.splits import Split
from classifiers.device.distributed import on_main, start_maximum
from classifiers.engine.cross_validation.folds import Plan, build_scorer
from classifiers.engine.cross_validation.pooling import pool_and_rank, write_results
from classifiers.engine.earlier_config import upgrade_reading
from classifiers.engine.folder import RunFolder
from classifiers.engine.job import Job, joined, open_job, prepare_job
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.launch.signals import handling
from classifiers.engine.setup.resolve import resolve_evaluation
from classifiers.engine.train import do_train
from classifiers.evaluation import evaluate
from classifiers.inference.feature_cache import with_cache
from classifiers.modeling.build import build_model
from classifiers.tasks import Predictions
from classifiers.utils.errors import Stopped, UserError, require

logger = logging.getLogger(__name__)


def run_folds(
    cfg: DictConfig,
    folds: int | None = None,
    rank: Rank = Rank(),  # noqa: B008 (it is frozen)
    config_file: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Returns the content of cross_validation.json. Raises `Stopped` after a signal."""
    require(not (overwrite and resume), "--overwrite starts anew, so it does not go with --resume.")
    with joined(prepare_job(cfg, rank).device, rank), contextlib.ExitStack() as stack:
        plan = Plan(cfg, folds)
        stack.callback(plan.folder.unlock)
        if not (earlier_record := on_main(plan.earlier_record) if resume else None):
            upgrade_reading(plan.cfg, config_file)
        plan.open_data(earlier_record)
        on_main(plan.folder.lock)
        plan.cfg.train.seed, finished, stale = on_main(
            lambda: plan.prepare(config_file, resume, overwrite)
        )
        parts, others, num_left_out = [], [], 0
        for fold in range(plan.folds):
            state = ", which is trained already" if fold in finished else ""
            logger.info(f"\nfold_{fold} ({fold + 1} of {plan.folds}){state}")
            with open_job(plan.config(fold), rank, config_file, overwrite) as job:
                if fold not in finished:
                    do_train(job, resume, overwrite, heatmaps=False)
                    on_main(lambda: plan.clear(stale))  # noqa: B023 (it is called at once)
                    stale = []
                on_main(lambda: _keep_only_final(job.folder))
                (held_out, *other_splits), left_out, task = _score(job, fold == 0)
                num_left_out += left_out
                on_main(plan.check_data)
                parts.append(held_out)
                others += other_splits
        pooled = pool_and_rank(parts)
        metadata: dict[str, Any] = {"task": task, "seed": plan.cfg.train.seed}
        metadata |= {"root": plan.whole.root, "num_left_out": num_left_out}
        metadata["num_trained_on"] = int(np.count_nonzero(pooled.trained_on))  # type: ignore[arg-type]
        if num_left_out:
            logger.info(f"\nLeft out:   {num_left_out:,} images that the initial weights know")
        if count := metadata["num_trained_on"]:
            logger.info(f"\nTrained on: {count:,} of the images, so new ones will score lower")
        return on_main(lambda: write_results(plan.folder.path, pooled, parts, others, metadata))


def _keep_only_final(folder: RunFolder) -> None:
    store = folder.checkpoints
    store.remove([file for file in store.files() if file.name != FINAL])


def _score(job: Job, with_others: bool) -> tuple[list[Predictions], int, str]:
    """Predicts the fold's held-out images with its final weights.

    Args:
        with_others: also predict the dataset's own validation and test images.

    Returns:
        The predictions for each split, whose `indices` are rows of the catalog; the number of the
        fold's images that were left out; and the model's task.
    """
    weights = on_main(lambda: open_checkpoint(job.folder.path / FINAL))
    cfg, card, test = resolve_evaluation(job.cfg, weights)
    channels_last = bool(weights.run and weights.run.channels_last)
    model = job.device.place(build_model(card, weights, cfg.model), channels_last).eval()
    if job.options.epochs == 0 and not job.options.max_iter:  # all folds have the same backbone
        model = with_cache(model)
    results = []
    with handling(job.stop):
        for split in [test, *(_others(cfg.dataloader.test, test) if with_others else ())]:
            split.place(job.device)
            scorer = build_scorer(cfg, card)
            options: Any = dict(precision=job.test_precision, stop_signal=job.stop.received)
            evaluate(model, split.loader, scorer, **options)
            predictions = scorer.predictions
            trained_on = split.trained_on
            trained_on = np.zeros(len(split.dataset), bool) if trained_on is None else trained_on
            rows = split.dataset.rows[predictions.indices]
            results.append(
                dataclasses.replace(
                    predictions, indices=rows, trained_on=trained_on[predictions.indices]
                )
            )
    if number := start_maximum(job.stop.number)()[0]:  # it came too late for the loops
        raise Stopped(number)
    return results, test.num_left_out, card.task


def _others(loader: DictConfig, fold: Split) -> Iterator[Split]:
    """Yields the dataset's validation and test splits, which belong to no fold."""
    for split in np.setdiff1d(fold.dataset.catalog.splits, [TRAIN]).tolist():
        try:
            dataset = build(loader.dataset, split=SPLITS[split], folds=None, fold=None)
            other = fold.with_dataset(dataset)
        except UserError as error:  # such as a class that no training image has
            logger.warning(f"suspects.csv goes without the {SPLITS[split]} images: {error}")
        else:
            other.loader.max_unreadable = 1.0  # they are only ranked, and in no score
            yield other
