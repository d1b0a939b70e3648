"""`train.fit_head`: before the first step, the head is fitted on the frozen backbone's features."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from detectron2.evaluation.evaluator import inference_context
from detectron2.utils import comm

from classifiers.checkpoint import ModelCard
from classifiers.data import build_data_loader, preprocessing
from classifiers.data.sampler import evaluation_steps
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.device.distributed import copy_from_main, gather_all, on_main
from classifiers.errors import require
from classifiers.evaluation.features import Cached, linear_head
from classifiers.logs import progress_bar
from classifiers.modeling.tasks import task_named
from classifiers.solver.heads import choose_head

logger = logging.getLogger(__name__)
_MAX_IMAGES = 50_000
_BATCH = 32


def fit_head(
    model: Any,
    card: ModelCard,
    train: Split,
    test: Split | None,
    precision: Precision,
    is_needed: bool,
) -> None:
    """All ranks must call it. Unless it `is_needed`, a model that it can't serve stays as it is."""
    layers = linear_head(model) if train.can_seek and not train.loader.collate_fn else []
    if not layers or any(layer.bias is None for layer in layers):
        problem = (
            "A head is fitted only for a ClassificationNet whose logits come from a linear layer "
            "with a bias, and a loader from build_data_loader with no collate_fn."
        )
        require(not is_needed, f"{problem} Use the finetune recipe, with train.fit_head=false.")
        logger.info(f"Head:       starts at random. {problem}")
        return
    copy_from_main(model.state_dict().values(), precision.device)
    loader, cached = _plain_loader(card, train, test), Cached(model, layers)
    loader.device = precision.device
    indices, features, labels, computed = _features(cached, loader, precision)
    task, logits = task_named(card.task), torch.empty(len(labels), len(layers[0].weight))
    targets = task.soft(task.targets(labels, logits), logits).float()
    groups = None
    if train.catalog is not None and len(train.catalog.groups):
        groups = train.catalog.groups[train.dataset.rows[indices]]
    weights = None if model.class_weights is None else model.class_weights.cpu()
    head = on_main(lambda: choose_head(features, targets, task, weights, groups))
    with torch.no_grad():
        for layer in layers:
            layer.weight.copy_(head.weight.view(layer.weight.shape))
            layer.bias.copy_(head.bias)
    logger.info(
        f"Head:       {head.name}, on {len(features):,} training images "
        f"({computed:,} new, the rest from the cache)"
    )


def _plain_loader(card: ModelCard, train: Split, test: Split | None) -> Any:
    """The training images as evaluation would give them, as far as their dataset allows."""
    dataset = copy.copy(train.dataset)
    if train.transform and not card.custom_transform:
        dataset.transform = preprocessing.eval_transform(card.preprocessing)
    elif test and hasattr(dataset, "transform") and getattr(test.dataset, "transform", None):
        dataset.transform = test.dataset.transform
    batch = getattr(test.loader, "batch_size", None) if test else None
    return build_data_loader(dataset, batch or _BATCH, train.num_workers, training=False)


def _features(
    cached: Cached, loader: Any, precision: Precision
) -> tuple[np.ndarray, torch.Tensor, torch.Tensor, int]:
    """The readable images' indices, features and labels, in order; and how many were computed."""
    chosen = np.sort(np.random.default_rng(0).permutation(len(loader.dataset))[:_MAX_IMAGES])
    steps = evaluation_steps(len(chosen), loader.batch_size, comm.get_rank(), comm.get_world_size())
    own = [step._replace(indices=chosen[step.indices].tolist()) for step in steps]
    parts = []
    bar = progress_bar(loader.load(own), "features", len(own), leave=False)
    with bar, inference_context(cached), torch.no_grad(), precision.autocast():
        for batch in bar:
            if batch.indices:
                parts.append((batch.indices, cached.features(batch[0]), batch[1].cpu()))
    ranks = gather_all((parts, cached.computed))
    parts = sorted((part for rank, _ in ranks for part in rank), key=lambda part: part[0][0])
    require(parts, "None of the training images can be read. `classifiers check` says why.")
    indices, features, labels = zip(*parts)
    return np.concatenate(indices), torch.cat(features), torch.cat(labels), sum(n for _, n in ranks)
