"""Uses a linear probe to test whether cropping or mirroring removes what the labels depend on.

The probe is cross-validated on the frozen features of whole images. Its held-out probabilities are
then compared, image by image, with those for the cropped or mirrored images.
"""

import numpy as np
import torch

from classifiers.solver.heads import FOLDS, deal_folds
from classifiers.tasks import Classification

MIN_IMAGES = 20
MIN_CLASS_SIZE = 3
KEPT_WHEN_SMALL = 0.5  # the share of the probe's gain over guessing that small images must keep
_RIDGE_PENALTY = 0.3  # relative to the total variance of the standardised features
_SCALES = torch.logspace(-1, 2, 31)
_CONFIDENT = 0.8  # a probability above this counts as confident
_STANDARD_ERRORS = 2.33  # a one-sided test at the 1% level
_FEW = 0.02  # the fraction of the images that counts as negligible


class Probe:
    """Cross-validated ridge regression on the features of whole images.

    Args:
        features: a row for each image. The methods take other views of the same images.
        targets: images x classes, each 0 or 1.
        groups: images of one group are held out together.
    """

    def __init__(
        self,
        features: torch.Tensor,
        targets: torch.Tensor,
        task: Classification,
        groups: np.ndarray | None,
    ) -> None:
        self.features, self.task = features, task
        self.targets = targets[:, targets.sum(0) > 0]
        self.folds = torch.from_numpy(deal_folds(task.strata(targets), groups))
        # A class can be tested only if the other folds have something to learn it from.
        in_fold = torch.stack([self.targets[self.folds == n].sum(0) for n in range(FOLDS)])
        self.is_testable = (in_fold.sum(0) >= MIN_CLASS_SIZE) & ((in_fold > 0).sum(0) > 1)
        self.is_member = (self.targets > 0) & self.is_testable
        self.logits = self._held_out_logits(features, features)

    def has_evidence(self) -> bool:
        """Returns whether the probe is good enough for its comparisons to be trusted.

        Most classes must be testable. The features must also beat guessing, both overall and for
        each class that has enough images to tell.
        """
        if len(self.targets) < MIN_IMAGES or not self.is_testable.float().mean() >= 0.8:
            return False
        if not is_clearly_positive(self._gains(self.logits)):
            return False
        for scores, is_member in zip(self.task.probabilities(self.logits).T, self.is_member.T):
            members, others = scores[is_member], scores[~is_member]
            outranked = (members[:, None] > others).float().mean(1)  # 0.5 by chance
            if min(len(members), len(others)) >= 10 and not is_clearly_positive(outranked - 0.5):
                return False
        return True

    def is_nearly_perfect(self) -> bool:
        """Returns whether whole images work so well that a crop could only do harm."""
        decisions = self.task.decisions(self.task.probabilities(self.logits))
        return bool((decisions != (self.targets > 0)).any(1).float().mean() <= _FEW)

    def centre_crop_harms(self, cropped: torch.Tensor) -> bool:
        """Compares with a head fitted on the crops, since training would use them too."""
        logits = self._held_out_logits(cropped, cropped)
        return self._is_worse(logits) or self._loses_labels(logits, _FEW)

    def random_crops_harm(self, cropped: torch.Tensor) -> bool:
        """Counts only crops that change the class, since random crops are meant to be harder."""
        return self._loses_labels(self._held_out_logits(self.features, cropped), 0.1)

    def mirror_harms(self, mirrored: torch.Tensor) -> bool:
        """Returns whether mirroring worsens predictions, or makes two classes look like each other.

        Two classes that the features cannot tell apart also count, because they may differ only in
        direction.
        """
        logits = self._held_out_logits(self.features, mirrored)
        if not self.is_testable.all() or self._is_worse(logits) or self._loses_labels(logits, _FEW):
            return True
        probabilities, is_absent = self.task.probabilities(logits), 1 - self.targets
        # Row a and column b sum over the images that have class a and lack class b.
        for_right_class = (self.targets * probabilities).T @ is_absent
        for_wrong_class = self.targets.T @ (is_absent * probabilities)
        is_confused = for_wrong_class > for_right_class / 2
        return bool((is_confused & is_confused.T).any())

    def shrinking_harms(self, small: torch.Tensor) -> bool:
        """Returns whether small images lose much of what the labels depend on.

        They may well be somewhat harder, since training ends at the full size.
        """
        logits = self._held_out_logits(small, small)
        if self._gains(logits).mean() < KEPT_WHEN_SMALL * self._gains(self.logits).mean():
            return True
        before, after = (
            (self.task.probabilities(each) * self.is_member).sum(0)
            for each in (self.logits, logits)
        )
        return bool(((after < 2 / 3 * before) & (self.is_member.sum(0) >= MIN_IMAGES)).any())

    def _gains(self, logits: torch.Tensor) -> torch.Tensor:
        """By how much each image's loss is below that of guessing from the class sizes."""
        shares = self.targets.mean(0).clamp(1e-3, 1 - 1e-3)
        guess = self.task.baseline_logits(shares).expand_as(logits)
        return self._losses(guess) - self._losses(logits)

    def _is_worse(self, logits: torch.Tensor) -> bool:
        increases = self._losses(logits) - self._losses(self.logits)
        return is_clearly_positive(increases) and bool(increases.mean() > 0.01)

    def _loses_labels(self, logits: torch.Tensor, tolerance: float) -> bool:
        """Returns whether some class goes from confidently detected to confidently missed.

        That must happen in at least two images, and in at least the fraction `tolerance` of the
        class's images. Changes in the opposite direction are subtracted.
        """
        before, after = self.task.probabilities(self.logits), self.task.probabilities(logits)
        lost = (self.is_member & (before > _CONFIDENT) & (after < 1 - _CONFIDENT)).sum(0)
        gained = (self.is_member & (after > _CONFIDENT) & (before < 1 - _CONFIDENT)).sum(0)
        return bool((lost - gained >= (tolerance * self.targets.sum(0)).clamp(min=2)).any())

    def _losses(self, logits: torch.Tensor) -> torch.Tensor:
        return self.task.losses(logits, self.targets)

    def _held_out_logits(self, fitted_on: torch.Tensor, scored: torch.Tensor) -> torch.Tensor:
        """Returns logits for each row of `scored`, from a head fitted on the other folds."""
        outputs = held_out_ridge(fitted_on, scored, self.targets, self.folds) - 0.5
        # Without smoothing, the scale would grow without limit when every prediction is correct.
        smoothing = 1 / (len(self.targets) + 2)
        losses = [self.task.losses(s * outputs[0], self.targets, None, smoothing) for s in _SCALES]
        return _SCALES[torch.stack(losses).sum(1).argmin()] * outputs[1]


def held_out_ridge(
    fitted_on: torch.Tensor, scored: torch.Tensor, targets: torch.Tensor, folds: torch.Tensor
) -> torch.Tensor:
    """Predicts each fold's targets by ridge regression on the other folds' rows of `fitted_on`.

    Returns:
        The predictions from `fitted_on` and from `scored`, stacked. They are 0 with only one fold.
    """
    variance = fitted_on.var(0, correction=0)
    spread = (variance + 0.01 * variance.mean()).sqrt().clamp(min=1e-12)
    views = (torch.stack([fitted_on, scored]) - fitted_on.mean(0)) / spread
    outputs = torch.zeros(2, *targets.shape)
    for fold in folds.unique() if len(folds.unique()) > 1 else ():
        is_held_out = folds == fold
        inputs, fitted_targets = views[0, ~is_held_out], targets[~is_held_out]
        centre, means = inputs.mean(0), fitted_targets.mean(0)
        inputs = inputs - centre
        gram = inputs @ inputs.T + _RIDGE_PENALTY * inputs.shape[1] * torch.eye(len(inputs))
        weight = inputs.T @ torch.linalg.solve(gram, fitted_targets - means)
        outputs[:, is_held_out] = (views[:, is_held_out] - centre) @ weight + means
    return outputs


def is_clearly_positive(values: torch.Tensor) -> bool:
    """Returns whether the mean is above 0 by more than chance would explain."""
    return bool(values.mean() > _STANDARD_ERRORS * values.std() / len(values) ** 0.5)


def balanced_sample(labels: np.ndarray, limit: int) -> np.ndarray:
    """Returns the indices of up to `limit` images, spread as evenly as possible over the classes.

    If that would give fewer than four images of each class, some classes are left out instead.
    """
    rng = np.random.default_rng(0)
    classes = rng.permutation(np.unique(labels))[: limit // 4]
    order = rng.permutation(np.flatnonzero(np.isin(labels, classes)))
    order = order[np.argsort(labels[order], kind="stable")]
    place_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(place_in_class, kind="stable")[:limit]])
