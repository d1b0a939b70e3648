"""Tests a crop, a mirror or a smaller size on the frozen features of some training images."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from classifiers.data import EvalTransform, ImageSource, TrainTransform
from classifiers.data.datasets.labels import rarest_labels
from classifiers.data.preprocessing import eval_transform
from classifiers.device.distributed import copy_from_main, on_main
from classifiers.engine.job import Job
from classifiers.engine.setup.resolve import Resolved
from classifiers.inference.feature_cache import Cached, linear_head
from classifiers.inference.features import Features, can_sample, features_of, groups_at, view_loader
from classifiers.modeling.tuning import uses_channels_last
from classifiers.solver.output_probes import OutputProbes
from classifiers.solver.probe import MIN_IMAGES, balanced_sample
from classifiers.tasks import task_named


class Evidence:
    """Tests whether a crop or a mirror harms a linear probe on a sample of training images."""

    def __init__(
        self, job: Job, run: Resolved, get_model: Callable[[], nn.Module], max_sample: int = 2000
    ) -> None:
        self.job, self.run, self.get_model, self.max_sample = job, run, get_model, max_sample
        self.precision = job.feature_precision(run.card)

    def against(self, name: str) -> str | None:
        """Returns why the crop or mirror called `name` must not be used, or None if it may be."""
        if isinstance(probe := self._probe, str):
            return probe
        harms: Callable[[torch.Tensor], bool]
        if name == "flip":
            if 4 * len(self.run.card.class_names or ()) > self._sample_size:
                return "there are too many classes to test it"
            harms, view = probe.mirror_harms, self._features(self._whole_view, mirror=True)
        elif on_main(probe.is_nearly_perfect):
            verb = "predicted" if self.run.card.targets else "classified"
            return f"whole images are already {verb} well"
        elif name == "scale":
            harms, view = probe.random_crops_harm, self._features(self._random_crops)
        else:
            centre = eval_transform(self.run.card.preprocessing)
            harms, view = probe.centre_crop_harms, self._features(centre)
        if not self._is_complete(view):
            return "some images could not be tested"
        if not on_main(lambda: harms(view.rows)):
            return None
        if name == "flip":
            return "it may change labels" if self.run.card.targets else "it may confuse classes"
        return "cropping lost labels in a test"

    def against_start(self, side: int) -> str | None:
        """Returns why training must not start at this short side, or None if it may."""
        if isinstance(probe := self._probe, str):
            return probe
        assert isinstance(self.run.train.transform, TrainTransform)
        growing = self.run.train.transform.starting_at(side)
        published, whole = self.run.card.preprocessing, self._whole_view
        small = EvalTransform(
            growing.start_size,
            whole.interpolation,
            squash=True,
            pad=published.pad,
            intensity_range=whole.intensity_range,
        )
        if not self._is_complete(view := self._features(small)):
            return "some images could not be tested"
        if on_main(lambda: probe.shrinking_harms(view.rows)):
            return "smaller images lost labels in a test"
        return None

    def _is_complete(self, view: Features) -> bool:
        return np.array_equal(view.indices, self._readable) and bool(view.rows.isfinite().all())

    @functools.cached_property
    def _probe(self) -> OutputProbes | str:
        """The probe on whole images, or the reason why there is none."""
        train, card = self.run.train, self.run.card
        if "has_head" not in (self.run.cfg.get("suggested") or ()):  # set for trained weights
            return "an untrained network cannot test it"
        if not (isinstance(train.dataset, ImageSource) and can_sample(train)):
            return "a custom dataset cannot be tested"
        if len(train.dataset) < MIN_IMAGES:
            return "there are too few images to test it"
        if not (head := linear_head(model := self.get_model())):
            return "a network without a linear head cannot test it"
        device, setting = self.job.device, self.run.cfg.train.channels_last
        device.place(model, uses_channels_last(setting, device, model, None))
        copy_from_main(model.state_dict().values(), device)
        self._cached = Cached(model, head)
        self._sample = balanced_sample(rarest_labels(train.dataset), self._sample_size)
        self._readable, features, labels = self._features(self._whole_view)
        if len(features) < MIN_IMAGES or not features.isfinite().all():
            return "there are too few images to test it"
        task = task_named(card.task, card.targets)
        logits = torch.empty(len(labels), len(head[0].weight))
        targets = task.soft(task.encode(labels, logits), logits).float()
        probe = OutputProbes(features, targets, task, groups_at(train, self._readable))
        return (
            probe
            if on_main(probe.has_evidence)
            else "a test on the training images was inconclusive"
        )

    @property
    def _sample_size(self) -> int:
        """A run that trains gets a larger sample, since testing mirroring needs every class."""
        size = int(np.clip(len(self.run.train.dataset) // 10, 128, 1000))
        classes = len(self.run.card.class_names or ()) + 1  # some images may have no label
        return min(max(size, 256, 4 * classes) if self.run.length.trains else size, self.max_sample)

    @property
    def _whole_view(self) -> EvalTransform:
        published = self.run.card.preprocessing
        return eval_transform(dataclasses.replace(published, squash=True, squash_crop_ratio=None))

    @property
    def _random_crops(self) -> TrainTransform:
        whole = self._whole_view
        return TrainTransform(
            whole.size,
            whole.interpolation,
            list(self.run.cfg.dataloader.train.dataset.transform.scale),
            flip=0,
            intensity_range=whole.intensity_range,
        )

    def _features(self, transform: Any, mirror: bool = False) -> Features:
        model = _Mirrored(self._cached) if mirror else self._cached
        return features_of(
            model, view_loader(self.run.train, transform), self._sample, self.precision
        )


class _Mirrored(nn.Module):
    def __init__(self, model: Cached) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.model.features(images.flip(-1))
