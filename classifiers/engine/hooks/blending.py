"""The hook that averages the trained weights with the initial ones, where that scores better."""

import logging
import math
from typing import Any

import numpy as np
import torch

from classifiers.checkpoint import ModelCard
from classifiers.checkpoint.contents import Weights
from classifiers.data.datasets.selection import select_images, unused_images
from classifiers.data.loading.selection import loader_like
from classifiers.data.splits import Split
from classifiers.device import Precision
from classifiers.engine.trainer import Hook
from classifiers.evaluation import ClassificationAcc, evaluate
from classifiers.inference.features import plain_loader, random_sample
from classifiers.utils.errors import require

logger = logging.getLogger(__name__)
MIN_HELD_OUT, _TRAINING_SAMPLE = 50, 48
_SLACK = 0.05  # a fitted head is nearly perfect on its own images, and training need not match it


def num_compared(num_training: int, num_unused: int) -> int:
    """The number of images on which `BlendWithStart` compares the weights."""
    if num_unused < MIN_HELD_OUT:
        return min(num_training, _TRAINING_SAMPLE)
    return min(num_unused, max(2 * MIN_HELD_OUT, num_training // 9), 2000)


class BlendWithStart(Hook):
    """Ends a run with an average of the trained and the initial weights (Wortsman et al., 2022).

    It takes another average if that is better on the training images that `max_images` left unused.
    If there are too few of those, it does so only if the preferred one fits the training images
    clearly worse. It must come before `Evaluation`, whose images play no part in the choice.

    Args:
        start_share: the initial weights' share in the preferred average.
    """

    def __init__(
        self, start_share: float, card: ModelCard, test: Split | None, precision: Precision
    ) -> None:
        # The trained weights' share in each average to try, in order of preference.
        self.shares = list(dict.fromkeys([1 - start_share, 1.0 if start_share else 0.5, 0.0]))
        self.card, self.test, self.precision = card, test, precision
        self._start: Weights | None = None

    def before_train(self) -> None:
        if self.trainer.start_iter == 0:
            self._start = self._weights()

    def _weights(self) -> Weights:
        state = self.trainer.net.state_dict().items()
        return {key: value.to("cpu", copy=True) for key, value in state if torch.is_tensor(value)}

    def after_step(self) -> None:
        if not (self.trainer.is_last and (start := self._start)):
            return
        self.trainer.check_weights()
        trained, (loader, is_held_out) = self._weights(), self._images()
        skills: dict[float, float] = {}
        for share in self.shares:
            self._load(start, trained, share)
            skills[share] = self._skill(loader)
            if not is_held_out and skills[self.shares[0]] >= 1 - _SLACK:
                break
        enough = max(skills.values()) - (0 if is_held_out else _SLACK)
        share = next(share for share, skill in skills.items() if skill >= enough)
        self._load(start, trained, share)
        self._start = None
        self.trainer.storage.put_scalar("trained_share", share, smoothing_hint=False)
        images = f"{len(loader.dataset):,} {'unused ' * is_held_out}training images"
        logger.info(f"The weights are {share:.0%} trained and {1 - share:.0%} initial, by {images}")

    def _images(self) -> tuple[Any, bool]:
        """Returns a loader of the images to compare on, and whether the run never saw them."""
        loader = plain_loader(self.card, self.trainer.split, self.test)
        unused = unused_images(loader.dataset)
        is_held_out = unused is not None and len(unused) >= MIN_HELD_OUT
        dataset = unused if is_held_out else loader.dataset
        count = num_compared(len(loader.dataset), len(unused or ()))
        is_chosen = np.isin(np.arange(len(dataset)), random_sample(len(dataset), count))
        loader = loader_like(loader, select_images(dataset, is_chosen))
        loader.device, loader.max_unreadable = self.precision.device, 1.0
        return loader, is_held_out

    def _load(self, start: Weights, trained: Weights, share: float) -> None:
        blended = {
            key: start[key].lerp(value, share) if value.is_floating_point() else value
            for key, value in trained.items()
        }
        (state := self.trainer.net.state_dict()).update(blended)
        self.trainer.net.load_state_dict(state)

    def _skill(self, loader: Any) -> float:
        scorer = ClassificationAcc(self.card.class_names, self.card.task, targets=self.card.targets)
        evaluate(self.trainer.net, loader, scorer, precision=self.precision)
        skill = scorer.predictions.skill()
        return skill if math.isfinite(skill) else -math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start, current = state["start"], self._weights()
        shapes = [
            {key: w.shape for key, w in each.items()} for each in (self._start or current, current)
        ]
        require(
            shapes[0] == shapes[1], "The checkpoint is damaged: its initial weights do not fit."
        )
