"""Scores the winner of a small dataset by cross-validation, so that it can train on every image."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from classifiers.auto.candidate import Candidate
from classifiers.auto.planning import FOLDS, Plan
from classifiers.auto.request import DATASET
from classifiers.auto.training import Training
from classifiers.checkpoint.store import FINAL
from classifiers.config import build
from classifiers.data import build_data_loader
from classifiers.data.datasets.labels import rarest_labels
from classifiers.data.datasets.opening import sharing_opener
from classifiers.deploy.restore import restore
from classifiers.device import Device
from classifiers.device.distributed import on_main
from classifiers.inference.features import groups_at
from classifiers.inference.loop import readable_batches, run_batches
from classifiers.modeling.tuning import uses_channels_last
from classifiers.solver import heads
from classifiers.tasks import Classification, Task, task_named
from classifiers.utils.errors import require
from classifiers.utils.validation import Count, Finite

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """The outputs for training images, each from a model that was fitted without that image.

    Attributes:
        outputs: logits, but with numbers in the user's units, since each fold has its own scale.
    """

    folds: Count
    indices: list[Count]
    outputs: list[list[Finite]]

    def logits(self, task: Task) -> torch.Tensor:
        outputs = torch.tensor(self.outputs)
        parts = [(part.task, outputs[:, part.logits]) for part in task.parts]
        return torch.cat(
            [own if isinstance(t, Classification) else t.encode(own, own) for t, own in parts], 1
        )


def frozen_held_out(candidates: Sequence[Candidate]) -> HeldOut:
    """Cross-validates the choice among `candidates` as well as the head.

    Each fold takes the candidate that is best on the other folds. The best one's own
    cross-validated score would be too good, since it was chosen by that score.
    """
    first = candidates[0]
    indices, train = first.features.indices, first.run.train
    folds = heads.deal_folds(rarest_labels(train.dataset)[indices], groups_at(train, indices))
    require(
        len(np.unique(folds)) > 1,
        "All the images belong to one group, so none can be held out to score the model. Add "
        "images of other groups, or set group_column=false if they are independent.",
    )
    logits = torch.zeros(len(indices), len(first.run.card.class_names or ()))
    for fold in np.unique(folds):
        is_training = folds != fold
        best = min(candidates, key=lambda each: np.nansum(each.losses[is_training]))
        logits[~is_training] = best.fit(is_training)(best.features.rows[~is_training])
    return HeldOut(len(np.unique(folds)), indices.tolist(), first.task.to_units(logits).tolist())


def trained_held_out(training: Training, plan: Plan, folder: Path, device: Device) -> HeldOut:
    """Trains `plan` on each fold, with as many epochs as the final run will have."""
    share, indices, outputs = (FOLDS - 1) / FOLDS, [], []
    fold_plan = dataclasses.replace(plan, steps=round(share * plan.steps))
    for fold in range(FOLDS):
        logger.info(f"Training:   fold {fold + 1} of {FOLDS}")
        budget, runs_left = training.budget, (FOLDS - fold) * share + 1
        deadline = budget.spent() + budget.left() * share / runs_left - plan.closing_seconds
        keys = {
            f"{DATASET}.folds": FOLDS,
            f"{DATASET}.fold": fold,
            "train.store_known_images": False,
        }
        cfg = training.train(fold_plan, folder / f"fold_{fold}", deadline, keys)
        with sharing_opener(node := cfg.dataloader.train.dataset, training.recipes.opener):
            whole = build(node, transform=None, folds=None, fold=None)
            held_out = build(node, transform=None, split="val")
        rows, values = on_main(lambda: _predict(folder / f"fold_{fold}" / FINAL, held_out, device))  # noqa: B023 (it is called at once)
        indices += whole.rows.searchsorted(rows).tolist()
        outputs += values
    return HeldOut(FOLDS, indices, outputs)


def _predict(
    checkpoint: Path, dataset: Any, device: Device
) -> tuple[np.ndarray, list[list[float]]]:
    """Returns the catalog's rows of the readable images, and the model's outputs for them."""
    saved = restore(checkpoint)
    model = device.place(saved.model, uses_channels_last(None, device, saved.model, saved.run))
    dataset.transform, task = saved.transform, task_named(saved.card.task, saved.card.targets)
    loader = build_data_loader(dataset, 16, training=False)
    indices, outputs = [], []
    for batch, logits in run_batches(
        model, readable_batches(loader, np.arange(len(dataset)), "scoring")
    ):
        indices += batch.indices
        outputs += task.to_units(logits.cpu()).tolist()
    return dataset.rows[indices], outputs
