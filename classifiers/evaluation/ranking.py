"""Computes each class's exact ROC and precision-recall curves from the stored scores."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from detectron2.utils import comm

from classifiers.device.distributed import gather_all, group_for
from classifiers.evaluation.score_store import ScoreStore, are_complete, sort_keys
from classifiers.tasks.metrics import Ranking


def rank_images(stores: list[ScoreStore], num_images: int) -> dict[int, Ranking]:
    """Returns a `Ranking` for each class that occurs, over all ranks. All ranks must call it.

    The curves need only two counts for each label that an image has, so the scores can be read a
    block at a time. A class is ranked only among the images whose label for it is known.
    """
    if not are_complete(stores, "ROC-AUC or average precision"):
        return {}
    local_keys = np.frombuffer(b"".join(store.positives for store in stores), np.int64)
    keys, repeats = np.unique(np.concatenate(gather_all(local_keys)), return_counts=True)
    counts = np.zeros((2, len(keys)), np.int64)
    block_size = 4 * len(keys)  # each block costs a search for every key
    for block in (block for store in stores for block in store.blocks_to_rank(block_size)):
        counts += _count_higher(block, keys)
    if comm.get_world_size() > 1:
        dist.all_reduce(torch.from_numpy(counts), group=group_for("gloo"))
    classes, starts = np.unique(keys >> 32, return_index=True)
    parts = (part[:, ::-1] for part in np.split(np.vstack([repeats, counts]), starts[1:], 1))
    num_unknown: Any = sum(gather_all(sum(store.num_unknown for store in stores)))
    rankings = {}
    for label, (tied, at_or_above, above) in zip(classes.tolist(), parts):
        known = num_images - int(num_unknown[label] if np.ndim(num_unknown) else 0)
        # The images with an unknown label come last, so only a tie for last place includes them.
        rankings[label] = Ranking(tied.cumsum(), np.minimum(at_or_above, known), above, known)
    return rankings


def _count_higher(block: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each key, counts its class's scores in `block` that are at least as high, and higher."""
    by_class = block.T.copy()
    by_class.sort()
    block_keys = sort_keys(np.arange(len(by_class))[:, None], by_class).ravel()
    class_ends = ((keys >> 32) + 1) * len(block)
    return class_ends - np.stack([block_keys.searchsorted(keys, s) for s in ("left", "right")])
