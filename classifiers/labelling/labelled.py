"""What the labels so far teach: a head for suggestions, and how the score has grown."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from classifiers.data import ImageDataset
from classifiers.solver.heads import FOLDS, choose_head, deal_folds
from classifiers.tasks import Classification, task_named
from classifiers.tasks.linear_heads import Head

_SHARES = (0.25, 0.5, 1.0)  # of the labels, with which the score is measured
_FEWEST, _ENOUGH_HELD_OUT = 10, 400


class Score(NamedTuple):
    """The cross-validated `score`, from 0 to 1, of heads fitted on `num_labels` images."""

    num_labels: int
    score: float


@dataclass
class Labelled:
    """The readable images of a dataset of classes, by their `indices`, with their features."""

    dataset: ImageDataset
    indices: np.ndarray
    features: torch.Tensor

    @cached_property
    def task(self) -> Classification:
        task = task_named(self.dataset.task, self.dataset.targets)
        assert isinstance(task, Classification)
        return task

    @cached_property
    def _targets(self) -> torch.Tensor:
        logits = torch.empty(len(self.indices), len(self.dataset.classes))
        labels = self.dataset.label_tensor(self.indices.tolist())
        return self.task.soft(self.task.encode(labels, logits), logits).float()

    @cached_property
    def _groups(self) -> np.ndarray:
        """Images of one group, or else identical files, are held out together."""
        if len(groups := self.dataset.catalog.groups):
            return groups[self.dataset.rows[self.indices]]
        return self.dataset.content_digests[self.indices]

    @property
    def can_teach(self) -> bool:
        return len(self._targets.nan_to_num().unique(dim=0)) > 1

    def fit(self, rows: np.ndarray | slice = slice(None)) -> Head:
        features, targets = self.features[rows], self._targets[rows]
        return choose_head(features, targets, self.task, groups=self._groups[rows])

    def growth(self) -> list[Score]:
        """Scores the same held-out images with more and more labels. It is empty for too few."""
        folds = deal_folds(self.task.strata(self._targets), self._groups)
        if len(folds) < _FEWEST or folds.max() < FOLDS - 1 or not self.can_teach:
            return []
        order = np.random.default_rng(0).permutation(len(folds))
        used = range(min(-(-_ENOUGH_HELD_OUT * FOLDS // len(folds)), FOLDS))
        truth, scores = torch.cat([self._targets[folds == fold] for fold in used]), []
        for share in (share for share in _SHARES if share == 1 or share * len(folds) >= _FEWEST):
            parts, sizes = [], []
            for fold in used:
                others = order[folds[order] != fold]
                sizes.append(max(round(share * len(others)), 1))
                parts.append(self.fit(others[: sizes[-1]])(self.features[folds == fold]))
            decisions = self.task.decisions(self.task.probabilities(torch.cat(parts)))
            score = self.task.score_decisions(decisions & ~truth.isnan(), truth == 1)
            scores.append(Score(round(float(np.mean(sizes))), score))
        return scores
