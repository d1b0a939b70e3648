"""Tests a crop or a mirror on each of a model's outputs, whether it is a class or a number."""

from collections.abc import Iterator

import numpy as np
import torch

from classifiers.solver.heads import deal_folds
from classifiers.solver.probe import (
    KEPT_WHEN_SMALL,
    MIN_IMAGES,
    Probe,
    held_out_ridge,
    is_clearly_positive,
)
from classifiers.tasks import Classification, Task

_NEARLY_PERFECT_R2 = 0.98
_MIRROR_R2 = 0.5  # below this, most of the number is unexplained, and may depend on direction
_NEGLIGIBLE = 0.01  # of the number's variance


class NumberProbe:
    """Like `Probe`, for a number. It compares the squared errors of a cross-validated ridge."""

    def __init__(
        self, features: torch.Tensor, values: torch.Tensor, groups: np.ndarray | None
    ) -> None:
        self.features = features
        self.values = (values - values.mean()) / values.std().clamp(min=1e-12)
        self.folds = torch.from_numpy(deal_folds(values[:, 0].numpy(), groups))
        self.errors = self._errors(features, features)
        self.r2 = 1 - float(self.errors.mean())

    def has_evidence(self) -> bool:
        return is_clearly_positive(self.values[:, 0].square() - self.errors)

    def is_nearly_perfect(self) -> bool:
        return self.r2 >= _NEARLY_PERFECT_R2

    def centre_crop_harms(self, cropped: torch.Tensor) -> bool:
        return self._is_worse(self._errors(cropped, cropped))

    def random_crops_harm(self, cropped: torch.Tensor) -> bool:
        """Any clear rise counts, since a crop changes a size, a count or a share of the area."""
        return self._is_worse(self._errors(self.features, cropped))

    def mirror_harms(self, mirrored: torch.Tensor) -> bool:
        return self.r2 < _MIRROR_R2 or self._is_worse(self._errors(self.features, mirrored))

    def shrinking_harms(self, small: torch.Tensor) -> bool:
        return 1 - float(self._errors(small, small).mean()) < KEPT_WHEN_SMALL * self.r2

    def _is_worse(self, errors: torch.Tensor) -> bool:
        increases = errors - self.errors
        return is_clearly_positive(increases) and bool(increases.mean() > _NEGLIGIBLE)

    def _errors(self, fitted_on: torch.Tensor, scored: torch.Tensor) -> torch.Tensor:
        outputs = held_out_ridge(fitted_on, scored, self.values, self.folds)[1]
        return (outputs - self.values).square()[:, 0]


class OutputProbes:
    """A probe for each output, on the images whose label for it is known.

    A view of the images is harmless only if it is harmless for every output.

    Args:
        soft: the result of the task's `soft`.
    """

    def __init__(
        self, features: torch.Tensor, soft: torch.Tensor, task: Task, groups: np.ndarray | None
    ) -> None:
        self._probes: list[tuple[Probe | NumberProbe, torch.Tensor]] = []
        self._has_enough_labels = True
        for part_task, targets in _outputs(task, soft):
            is_known = ~targets[:, 0].isnan()
            if is_known.sum() < MIN_IMAGES:
                self._has_enough_labels = False
                break
            known = features[is_known], targets[is_known]
            known_groups = None if groups is None else groups[is_known.numpy()]
            probe = (
                Probe(*known, part_task, known_groups)
                if isinstance(part_task, Classification)
                else NumberProbe(*known, known_groups)
            )
            self._probes.append((probe, is_known))

    def has_evidence(self) -> bool:
        return self._has_enough_labels and all(probe.has_evidence() for probe, _ in self._probes)

    def is_nearly_perfect(self) -> bool:
        return all(probe.is_nearly_perfect() for probe, _ in self._probes)

    def centre_crop_harms(self, cropped: torch.Tensor) -> bool:
        return any(probe.centre_crop_harms(cropped[rows]) for probe, rows in self._probes)

    def random_crops_harm(self, cropped: torch.Tensor) -> bool:
        return any(probe.random_crops_harm(cropped[rows]) for probe, rows in self._probes)

    def mirror_harms(self, mirrored: torch.Tensor) -> bool:
        return any(probe.mirror_harms(mirrored[rows]) for probe, rows in self._probes)

    def shrinking_harms(self, small: torch.Tensor) -> bool:
        return any(probe.shrinking_harms(small[rows]) for probe, rows in self._probes)


def _outputs(task: Task, soft: torch.Tensor) -> Iterator[tuple[Task, torch.Tensor]]:
    """Divides the labels so that, in each piece, an image's labels are all known or all unknown."""
    for part in task.parts:
        targets = soft[:, part.logits]
        is_unknown = targets.isnan()
        are_known_together = (is_unknown == is_unknown[:, :1]).all()
        for piece in [targets] if are_known_together else targets.split(1, 1):
            yield part.task, piece
