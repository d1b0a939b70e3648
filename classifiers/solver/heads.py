"""A linear head from fixed features, in seconds. Cross-validation chooses its kind and strength."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from classifiers.modeling.tasks import Task

FOLDS = 5
_SHRINKAGES = (0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_PENALTIES = (300, 30, 3, 0.3)  # on the summed loss. Each starts from the solution before it
_USUAL = "logistic regression with penalty 3"  # where nothing can be held out
_MAX_VALIDATED = 5000  # images
_MAX_LOGISTIC = 5e9  # images x features x classes, beyond which it would take many minutes
_SCALES = torch.logspace(-3.5, 1, 46)


@dataclass(frozen=True)
class Head:
    """`name` says how it was fitted."""

    name: str
    weight: torch.Tensor
    bias: torch.Tensor

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return features @ self.weight.T + self.bias


def choose_head(
    features: torch.Tensor,
    targets: torch.Tensor,
    task: Task,
    class_weights: torch.Tensor | None = None,
    groups: np.ndarray | None = None,
) -> Head:
    """The head with the lowest held-out loss, scaled so that it is as sure as it is right.

    Args:
        targets: images x classes, from 0 to 1.
        groups: images of one group are held out together.
    """
    mean, variance = features.mean(0), features.var(0, correction=0)
    spread = (variance + 0.01 * variance.mean()).sqrt().clamp(min=1e-12)  # some may be dead
    basis = torch.diag(1 / spread)
    if len(features) < len(mean):  # the images span few directions, and a head needs no others
        basis = basis @ torch.linalg.qr(((features - mean) / spread).T).Q
    problem = _Problem((features - mean) @ basis, targets, task, class_weights, len(mean))
    name, scale = problem.cross_validate(groups)
    head = next(head for head in problem.heads() if head.name == name)
    weight = scale * head.weight @ basis.T
    return Head(name, weight, scale * head.bias + problem.prior(head) - weight @ mean)


@dataclass(frozen=True)
class _Problem:
    features: torch.Tensor  # standardised
    targets: torch.Tensor
    task: Task
    class_weights: torch.Tensor | None
    width: int  # of the features before they were projected

    def cross_validate(self, groups: np.ndarray | None) -> tuple[str, float]:
        """The name of the best head, and the factor for its logits."""
        folds = torch.from_numpy(deal_folds(self.targets.argmax(1).numpy(), groups))
        used = torch.zeros(len(folds), dtype=torch.bool)
        used[np.random.default_rng(0).permutation(len(folds))[:_MAX_VALIDATED]] = True
        smoothing = 1 / (int(used.sum()) + 2)  # or the scale would run off where all is right
        held_out: dict[str, list[torch.Tensor]] = {}  # for each fold, scales x images
        for fold in range(FOLDS):
            known, held = used & (folds != fold), used & (folds == fold)
            if self.task.is_exclusive:  # no head can name a class that it has never seen
                held &= self.targets[:, self.targets[known].sum(0) == 0].sum(1) == 0
            for head in self.heads(known) if held.any() and known.any() else ():
                logits = _SCALES[:, None, None] * head(self.features[held]) + self.prior(head)
                targets = self.targets[held].repeat(len(_SCALES), 1)
                losses = self.task.losses(
                    logits.flatten(0, 1), targets, self.class_weights, smoothing
                )
                held_out.setdefault(head.name, []).append(losses.view(len(_SCALES), -1))
        if not held_out:
            return _USUAL if self._tries_logistic else next(self.heads()).name, 1.0
        tables = {name: torch.cat(parts, 1) for name, parts in held_out.items()}
        scales = {name: int(table.sum(1).argmin()) for name, table in tables.items()}
        best = _best({name: table[scales[name]] for name, table in tables.items()})
        return best, float(_SCALES[scales[best]])

    @property
    def _tries_logistic(self) -> bool:
        size = self.features.numel() * self.targets.shape[1]
        return size <= _MAX_LOGISTIC or not self.task.is_exclusive

    def heads(self, rows: torch.Tensor | slice = slice(None)) -> Iterator[Head]:
        features, targets = self.features[rows], self.targets[rows]
        if self.task.is_exclusive:
            yield from _discriminants(features, targets, self.width)
        if self._tries_logistic:
            yield from self._regressions(features, targets)

    def prior(self, head: Head) -> torch.Tensor | float:
        """What the classes' sizes add to a discriminant's logits. It is not scaled with them."""
        if not head.name.startswith("LDA"):
            return 0.0
        weights = 1 if self.class_weights is None else self.class_weights
        logarithms = (self.targets.sum(0) * weights).clamp(min=1e-9).log()
        return logarithms - logarithms.max()

    def _regressions(self, features: torch.Tensor, targets: torch.Tensor) -> Iterator[Head]:
        weight = nn.Parameter(torch.zeros(targets.shape[1], features.shape[1]))
        bias = nn.Parameter(torch.zeros(targets.shape[1]))
        answers = 1 if self.task.is_exclusive else targets.shape[1]  # that a loss is the mean of
        for penalty in _PENALTIES:
            solver = torch.optim.LBFGS(
                [weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
            )

            def objective(penalty: float = penalty) -> torch.Tensor:
                weight.grad = bias.grad = None
                losses = self.task.losses(features @ weight.T + bias, targets, self.class_weights)
                total = (answers * losses.sum() + penalty / 2 * weight.square().sum()) / len(losses)
                total.backward()
                return total.detach()

            solver.step(objective)
            name = f"logistic regression with penalty {penalty}"
            yield Head(name, weight.detach().clone(), bias.detach().clone())


def _best(losses: dict[str, torch.Tensor]) -> str:
    """By each image's held-out loss. A discriminant stays unless it is beaten by a standard error,
    since it holds up better where new images differ from the training ones."""
    ranked = sorted(losses, key=lambda name: float(losses[name].mean()))
    discriminant = next((name for name in ranked if name.startswith("LDA")), ranked[0])
    gains = losses[discriminant] - losses[ranked[0]]
    is_clear = gains.mean() > gains.std(correction=0) / len(gains) ** 0.5
    return ranked[0] if is_clear else discriminant


def _discriminants(features: torch.Tensor, targets: torch.Tensor, width: int) -> Iterator[Head]:
    """Linear discriminant analysis, with the covariance shrunk towards a sphere."""
    means = targets.T @ features / targets.sum(0).clamp(min=1e-9)[:, None]
    residuals = features - targets @ means
    values, vectors = torch.linalg.eigh((residuals.T @ residuals).double() / len(features))
    sphere, rotated = max(float(values.sum()) / width, 1e-3), means.double() @ vectors
    for shrinkage in _SHRINKAGES:
        weight = (rotated / ((1 - shrinkage) * values + shrinkage * sphere) @ vectors.T).float()
        yield Head(f"LDA with shrinkage {shrinkage}", weight, -(weight * means).sum(1) / 2)


def deal_folds(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Each image's fold. A class's images, or groups, go round the folds."""
    keys = np.arange(len(labels)) if groups is None else groups
    _, firsts, units = np.unique(keys, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(firsts)), labels[firsts]))
    return (np.argsort(order) % FOLDS)[units]
