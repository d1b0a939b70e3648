"""Loads one pretrained network, times it, and cross-validates a head on its frozen features."""

import dataclasses
import math
import time
from typing import Any

import numpy as np
import torch
from detectron2.utils import comm

from classifiers.auto.planning import Trial
from classifiers.auto.request import Recipes
from classifiers.auto.scoring import score_logits
from classifiers.config.save import CROPPING_KEYS
from classifiers.data.datasets.labels import rarest_labels
from classifiers.device.distributed import copy_from_main, gather_all, on_main
from classifiers.engine.job import Job
from classifiers.engine.setup.cropping import small_start
from classifiers.engine.setup.resolve import resolve
from classifiers.inference.feature_cache import Cached, linear_head
from classifiers.inference.features import Features, features_of, groups_at, plain_loader
from classifiers.inference.speed import forward_seconds, latency_ms
from classifiers.modeling.build import build_model, check_model
from classifiers.modeling.tuning import uses_channels_last
from classifiers.solver.heads import choose_head
from classifiers.tasks import task_named
from classifiers.tasks.linear_heads import Head
from classifiers.utils.errors import require
from classifiers.utils.sizes import shape_of

# Milder than those of `finetune`, which the features of a small network often cannot bear.
_CROPS_TO_TEST = "${oc.select:suggested.scale,[0.5,1.0]}"


class Candidate:
    """A network at one image size. All ranks must make it, and call its methods.

    Args:
        size: None for the size that comes with the weights.

    Attributes:
        trial: what is known of it. The scores are filled in by `cross_validate`.
        losses: each sampled image's held-out loss, which is NaN if it could not be held out.

    Raises:
        UserError: if the network cannot be built, or no head can be fitted for it.
    """

    def __init__(self, job: Job, recipes: Recipes, network: str, size: int | None) -> None:
        start = time.monotonic()
        keys = {"model.model.name": network, "dataloader.image_size": size, "train.max_iter": 500}
        self.job = dataclasses.replace(job, cfg=recipes.config("finetune", keys))
        if not recipes.cropping and CROPPING_KEYS["scale"] not in recipes.stated:
            self.job.cfg.dataloader.train.dataset.transform.scale = _CROPS_TO_TEST
        self.run = run = resolve(self.job.cfg, opener=recipes.opener)
        job.device.seed(run.cfg.train.seed)
        self.model: Any = build_model(run.card, None, run.cfg.model, new_classes=True)
        check_model(self.model, run.card, run.train.image_sizes[-1:])
        head = linear_head(self.model)
        require(head and head[0].bias is not None, f"{network} has no linear head with a bias.")
        channels_last = uses_channels_last(
            run.cfg.train.channels_last, job.device, self.model, None
        )
        job.device.place(self.model, channels_last)
        copy_from_main(self.model.state_dict().values(), job.device)
        self._cached, self.task = (
            Cached(self.model, head),
            task_named(run.card.task, run.card.targets),
        )
        self.precision = job.feature_precision(run.card)
        setup_seconds, shape = (
            time.monotonic() - start,
            shape_of(run.card.preprocessing.image_size or 224),
        )
        self.trial: Trial = on_main(
            lambda: Trial(
                network,
                min(shape),
                num_images=0,
                loss=0.0,
                score=None,
                first_score=None,
                skill=None,
                seconds=forward_seconds(self.model, shape, job.test_precision)
                / comm.get_world_size(),
                setup_seconds=setup_seconds,
                latency_ms=latency_ms(self.model, shape),
                parameters=sum(parameter.numel() for parameter in self.model.parameters()),
                num_features=head[0].weight[0].numel(),
                can_grow=False,
            )
        )
        self.features = Features(np.empty(0, int), torch.empty(0), torch.empty(0))
        self.losses = np.empty(0)

    def check_growth(self) -> None:
        """Finds out whether the network may start training on smaller images."""
        can_grow = small_start(self.run.train.transform, lambda: self.model) is not None
        self.trial = dataclasses.replace(self.trial, can_grow=can_grow)

    def cross_validate(self, sample: np.ndarray, load_seconds: float) -> None:
        """Scores a head on the training images with these indices."""
        loader = plain_loader(self.run.card, self.run.train, None)
        loader.batch_size = 16 if self.job.device.kind == "cpu" else 64
        start, known = time.monotonic(), self._cached.computed
        stop_signal = self.job.stop.received
        self.features = features_of(self._cached, loader, sample, self.precision, stop_signal)
        require(len(self.features.rows), "None of the sampled training images can be read.")
        require(self.features.rows.isfinite().all(), "Its features are not finite.")
        computed = sum(gather_all(self._cached.computed - known))
        seconds = (time.monotonic() - start - len(sample) * load_seconds) / max(computed, 1)
        # Features in bfloat16 say too little about the speed of scoring.
        is_better_measure = computed >= 64 and self.precision == self.job.test_precision
        seconds = on_main(lambda: seconds) if is_better_measure else 0
        self.trial, self.losses = self._scored(seconds)

    def fit(self, rows: np.ndarray | slice) -> Head:
        """Fits a head on these rows of `features`."""
        indices, features, labels = self.features
        logits = torch.empty(len(labels), len(self.run.card.class_names or ()))
        targets = self.task.soft(self.task.encode(labels, logits), logits).float()
        weights = self.model.class_weights
        groups = groups_at(self.run.train, indices[rows])
        return choose_head(
            features[rows],
            targets[rows],
            self.task,
            weights if weights is None else weights.cpu(),
            groups,
        )

    def _scored(self, seconds: float) -> tuple[Trial, np.ndarray]:
        logits, indices = on_main(lambda: self.fit(slice(None)).held_out), self.features.indices
        assert logits is not None
        trial = dataclasses.replace(self.trial, num_images=len(indices))
        if seconds > trial.seconds / 3:
            trial = dataclasses.replace(trial, seconds=seconds)
        losses, is_scored = np.full(len(indices), np.nan), ~logits.isnan().all(1).numpy()
        if not is_scored.any():  # then a larger network is the better guess
            return dataclasses.replace(trial, loss=trial.parameters**-0.25), losses
        dataset, card = self.run.train.dataset, self.run.card
        predictions = score_logits(
            card, dataset, indices[is_scored], logits[is_scored].nan_to_num()
        )
        losses[is_scored] = predictions.losses
        score, skill = (
            value if math.isfinite(value) else None
            for value in (predictions.summary()[self.task.best_metric], predictions.skill())
        )
        if (
            skill is not None
        ):  # a sample with a third of the classes has about a third of the errors
            classes = rarest_labels(dataset)
            share = len(np.unique(classes[indices])) / len(np.unique(classes))
            skill = 1 - (1 - skill) / share
        first_score = self.trial.first_score if self.trial.num_images else score
        scores: dict[str, Any] = dict(score=score, first_score=first_score, skill=skill)
        return dataclasses.replace(trial, loss=float(np.nanmean(losses)), **scores), losses
