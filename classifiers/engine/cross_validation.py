"""Cross-validation: an ordinary run for each fold, and then their predictions together."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from omegaconf import DictConfig

from classifiers.checkpoint import DatasetRecord, open_checkpoint
from classifiers.checkpoint.store import FINAL
from classifiers.config import build
from classifiers.data import identity
from classifiers.data.sources.catalog import SPLITS, TRAIN
from classifiers.data.splits import Split
from classifiers.device.distributed import on_main, start_maximum
from classifiers.engine.folder import RunFolder
from classifiers.engine.folds import Plan, build_scorer
from classifiers.engine.job import Job, joined, open_job, prepare_job
from classifiers.engine.launch import Rank
from classifiers.engine.resolve import resolve_evaluation
from classifiers.engine.signals import handling
from classifiers.engine.train import do_train
from classifiers.errors import Stopped, UserError, require
from classifiers.evaluation import evaluate
from classifiers.evaluation.features import with_cache
from classifiers.evaluation.pooling import pool_and_rank, write_results
from classifiers.evaluation.predictions import Scored
from classifiers.modeling.build import build_model
from classifiers.outputs import is_ours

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
        on_main(plan.folder.lock)
        plan.cfg.train.seed, finished, stale = on_main(
            lambda: plan.prepare(config_file, resume, overwrite)
        )
        initial = plan.cfg.train.init_checkpoint
        earlier = on_main(lambda: open_checkpoint(initial).run) if initial else None
        parts, others = [], []
        for fold in range(plan.folds):
            state = ", which is trained already" if fold in finished else ""
            logger.info(f"\nfold_{fold} ({fold + 1} of {plan.folds}){state}")
            with open_job(plan.config(fold), rank, config_file, overwrite) as job:
                if fold not in finished:
                    do_train(job, resume, overwrite, heatmaps=False)
                    on_main(lambda: plan.clear(stale))  # noqa: B023 (it is called at once)
                    stale = []
                on_main(lambda: _keep_only_final(job.folder))
                own, *rest = _score(job, earlier.dataset if earlier else None, fold == 0)
                on_main(plan.check_data)
                parts.append(own)
                others += rest
        found = pool_and_rank(parts)
        if seen := np.count_nonzero(found.trained_on):  # type: ignore[arg-type]
            logger.warning(f"{initial} was trained on {seen:,} of the images: scores are too good.")
        notes = {"seed": plan.cfg.train.seed, "root": plan.whole.root}
        return on_main(lambda: write_results(plan.folder.path, found, parts, others, notes))


def _keep_only_final(folder: RunFolder) -> None:
    for file in folder.checkpoints.files():
        if file.name != FINAL and is_ours(file, "checkpoint"):
            file.unlink()


def _score(job: Job, earlier: DatasetRecord | None, with_others: bool) -> list[Scored]:
    """By the fold's final weights: its images, and then the root's own validation and test images.

    `indices` are rows of the catalog. `earlier` is what the initial weights were trained on.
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
            scorer = build_scorer(cfg, card.class_names, card.task)
            options: Any = dict(precision=job.test_precision, stop_signal=job.stop.received)
            evaluate(model, split.loader, scorer, **options)
            found = scorer.predictions
            seen = identity.trained_on(split.dataset, earlier) if earlier else None
            seen = np.zeros(len(split.dataset), bool) if seen is None else seen
            rows = split.dataset.rows[found.indices]
            results.append(dataclasses.replace(found, indices=rows, trained_on=seen[found.indices]))
    if number := start_maximum(job.stop.number)()[0]:  # it came too late for the loops
        raise Stopped(number)
    return results


def _others(loader: DictConfig, fold: Split) -> Iterator[Split]:
    for split in np.setdiff1d(fold.dataset.catalog.splits, [TRAIN]).tolist():
        try:
            dataset = build(loader.dataset, split=SPLITS[split], folds=None, fold=None)
        except UserError as error:  # such as a class that no training image has
            logger.warning(f"suspects.csv goes without the {SPLITS[split]} images: {error}")
        else:
            yield Split(build(loader, dataset=dataset))
