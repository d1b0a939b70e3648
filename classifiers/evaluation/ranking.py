"""ROC and precision-recall curves, exact, from two counts for each label that an image has."""

from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from detectron2.utils import comm

from classifiers.device.distributed import gather_all, group_for
from classifiers.evaluation.odds import Odds, are_whole, keys_of


class Ranking(NamedTuple):
    """How one class's score orders all images. The arrays have an entry for each distinct score
    among the class's own images, the highest first."""

    hits: np.ndarray  # its own images with that score or more
    claimed: np.ndarray  # all images with that score or more
    above: np.ndarray  # all images with more
    num_images: int

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.hits, prepend=0) @ (self.hits / self.claimed) / self.hits[-1])

    @property
    def roc_auc(self) -> float | None:
        if not (points := self.roc_curve()).size:
            return None
        x, y = points.T
        return float(np.diff(x) @ (y[1:] + y[:-1]) / 2)

    def roc_curve(self) -> np.ndarray:
        """Corners of false and true positive rate. None at all if every image is of the class."""
        if not (negatives := self.num_images - self.hits[-1]):
            return np.empty((0, 2))
        before = np.r_[0, self.hits[:-1]]
        corners = np.stack([self.above - before, before, self.claimed - self.hits, self.hits], 1)
        return np.vstack([(0, 0), corners.reshape(-1, 2) / (negatives, self.hits[-1]), (1, 1)])

    def precision_recall_curve(self) -> np.ndarray:
        """Corners of recall and precision, in the steps whose area is `average_precision`."""
        recall, precision = self.hits / self.hits[-1], self.hits / self.claimed
        return np.stack([np.r_[0, recall[:-1]], precision, recall, precision], 1).reshape(-1, 2)


def rank_images(odds: list[Odds], num_images: int) -> dict[int, Ranking]:
    """For each class that occurs, over the `odds` of all ranks. All ranks must call it."""
    if not are_whole(odds, "ROC-AUC or average precision"):
        return {}
    own = np.frombuffer(b"".join(part.positives for part in odds), np.int64)
    keys, repeats = np.unique(np.concatenate(gather_all(own)), return_counts=True)
    counts = np.zeros((2, len(keys)), np.int64)
    size = 4 * len(keys)  # each block costs a search for every key
    for block in (block for part in odds for block in part.blocks(size)):
        counts += _count(block, keys)
    if comm.get_world_size() > 1:
        dist.all_reduce(torch.from_numpy(counts), group=group_for("gloo"))
    classes, starts = np.unique(keys >> 32, return_index=True)
    parts = (part[:, ::-1] for part in np.split(np.vstack([repeats, counts]), starts[1:], 1))
    return {
        label: Ranking(tied.cumsum(), claimed, above, num_images)
        for label, (tied, claimed, above) in zip(classes.tolist(), parts)
    }


def _count(block: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each key, the scores of its class in `block` that are at least as high, and higher."""
    ordered = block.T.copy()
    ordered.sort()
    found, ends = keys_of(np.arange(len(ordered))[:, None], ordered).ravel(), (keys >> 32) + 1
    return ends * len(block) - np.stack([found.searchsorted(keys, s) for s in ("left", "right")])
