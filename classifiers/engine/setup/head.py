"""Fits the head on the frozen backbone's features before the first step, for `train.fit_head`."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from classifiers.config.options import TrainOptions
from classifiers.data.loading.readability import TRAIN_LIMIT_KEY
from classifiers.device import Precision
from classifiers.device.distributed import copy_from_main, gather_all, on_main
from classifiers.engine.setup.resolve import Resolved
from classifiers.inference.feature_cache import Cached, linear_head
from classifiers.inference.features import (
    can_sample,
    features_of,
    groups_at,
    plain_loader,
    random_sample,
    view_loader,
)
from classifiers.solver.heads import choose_head
from classifiers.tasks import task_named
from classifiers.utils.errors import require

logger = logging.getLogger(__name__)
_MAX_IMAGES = 50_000


def fit_head(
    model: Any,
    run: Resolved,
    options: TrainOptions,
    precision: Precision,
    stop_signal: Callable[[], int] = lambda: 0,
) -> None:
    """Sets the head's weights in place. All ranks must call it.

    Raises:
        UserError: if the model has no head that can be fitted, and `options` state `fit_head`.
    """
    card, train, is_needed = run.card, run.train, options.fit_head
    layers = linear_head(model) if can_sample(train) else []
    if not layers or any(layer.bias is None for layer in layers):
        problem = (
            "A head is fitted only for a ClassificationNet whose logits come from a linear layer "
            "with a bias, and a loader from build_data_loader with no collate_fn."
        )
        require(not is_needed, f"{problem} Use the finetune recipe, with train.fit_head=false.")
        logger.info(f"Head:       starts at random. {problem}")
        return
    copy_from_main(model.state_dict().values(), precision.device)
    loader, cached = plain_loader(card, train, run.test), Cached(model, layers)
    chosen = random_sample(len(loader.dataset), _MAX_IMAGES)
    indices, features, labels = features_of(cached, loader, chosen, precision, stop_signal)
    failed = set(chosen.tolist()) - set(indices.tolist())
    loader.unreadable.check_share(failed, len(chosen), train.loader.max_unreadable, TRAIN_LIMIT_KEY)
    require(len(indices), "None of the training images can be read. `classifiers check` says why.")
    computed, groups = sum(gather_all(cached.computed)), groups_at(train, indices)
    if options.head_crops:
        loader = view_loader(train, train.dataset.transform)
        crops = features_of(cached, loader, indices, precision, stop_signal)
        features, labels = torch.cat([features, crops.rows]), torch.cat([labels, crops.labels])
        groups = indices if groups is None else groups  # a crop is held out with its image
        groups = np.concatenate([groups, groups[indices.searchsorted(crops.indices)]])
    task = task_named(card.task, card.targets)
    logits = torch.empty(len(labels), len(layers[0].weight))
    targets = task.soft(task.encode(labels, logits), logits).float()
    weights = None if model.class_weights is None else model.class_weights.cpu()
    head = on_main(lambda: choose_head(features, targets, task, weights, groups))
    with torch.no_grad():
        for layer in layers:
            layer.weight.copy_(head.weight.view(layer.weight.shape))
            layer.bias.copy_(head.bias)
    logger.info(
        f"Head:       {head.name}, on {len(indices):,} training images "
        f"({computed:,} new, the rest from the cache)"
        + " and a random crop of each"
        * bool(options.head_crops)
    )
