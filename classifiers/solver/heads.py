"""Fits a linear head on frozen features, choosing its kind and strength by cross-validation."""

import numpy as np
import torch

from classifiers.tasks import Classification, Task
from classifiers.tasks.linear_heads import Head, HeadProblem
from classifiers.utils.errors import require

FOLDS = 5
_MAX_VALIDATED = 5000  # the most images that cross-validation uses
_SCALES = torch.logspace(-3.5, 1, 46)


def choose_head(
    features: torch.Tensor,
    targets: torch.Tensor,
    task: Task,
    class_weights: torch.Tensor | None = None,
    groups: np.ndarray | None = None,
) -> Head:
    """Fits a head for each of the task's outputs, on the images whose label for it is known.

    Args:
        targets: the result of the task's `soft`.
        groups: images of one group are held out together.
    """
    heads, names = [], []
    for part in task.parts:
        soft = targets[:, part.logits]
        is_known = ~soft.isnan().all(1)
        require(is_known.any(), f"No readable training image has a label for {part.name!r}.")
        head = _choose_for_output(
            features if is_known.all() else features[is_known],
            soft[is_known],
            part.task,
            None if class_weights is None else class_weights[part.logits],
            None if groups is None else groups[is_known.numpy()],
        )
        heads.append(head)
        names.append(f"{head.name} for {part.name}" if part.name else head.name)
    weights, biases = [head.weight for head in heads], [head.bias for head in heads]
    return Head("; ".join(names), torch.cat(weights), torch.cat(biases))


def _choose_for_output(
    features: torch.Tensor,
    targets: torch.Tensor,
    task: Task,
    class_weights: torch.Tensor | None,
    groups: np.ndarray | None,
) -> Head:
    """Returns the head with the lowest held-out loss.

    A head for classes is also scaled, so that confidence matches accuracy.
    """
    has_classes = isinstance(task, Classification)
    mean, variance = features.mean(0), features.var(0, correction=0)
    # some features may be constant
    spread = (variance + 0.01 * variance.mean()).sqrt().clamp(min=1e-12)
    basis = torch.diag(1 / spread)
    # With fewer images than features, project onto the subspace that the images span. A head
    # for a number weighs each feature, so it needs the features as they are.
    if has_classes and len(features) < len(mean):
        basis = basis @ torch.linalg.qr(((features - mean) / spread).T).Q
    problem = HeadProblem((features - mean) @ basis, targets, class_weights, len(mean))
    heads = task.candidate_heads(problem, slice(None))
    if best := _cross_validate(problem, task, groups, _SCALES if has_classes else torch.ones(1)):
        name, scale = best
        head = next(head for head in heads if head.name == name)
    else:
        head, scale = max(heads, key=lambda head: head.is_default), 1.0
    weight = scale * head.weight @ basis.T
    return Head(head.name, weight, scale * head.bias + head.prior - weight @ mean)


def _cross_validate(
    problem: HeadProblem, task: Task, groups: np.ndarray | None, factors: torch.Tensor
) -> tuple[str, float] | None:
    """Returns the best head's name and the best of the `factors` for its logits, or None if no
    image can be held out."""
    folds = torch.from_numpy(deal_folds(task.strata(problem.targets), groups))
    is_used = torch.zeros(len(folds), dtype=torch.bool)
    is_used[np.random.default_rng(0).permutation(len(folds))[:_MAX_VALIDATED]] = True
    # Without smoothing, the scale would grow without limit when every image is predicted right.
    smoothing = 1 / (int(is_used.sum()) + 2)
    fold_losses: dict[str, list[torch.Tensor]] = {}  # by head, then by fold: scales x images
    preferred = set()
    for fold in range(FOLDS):
        is_training, is_held_out = is_used & (folds != fold), is_used & (folds == fold)
        is_held_out &= task.can_validate(problem.targets, problem.targets[is_training])
        if not (is_training.any() and is_held_out.any()):
            continue
        targets = problem.targets[is_held_out].repeat(len(factors), 1)
        for head in task.candidate_heads(problem, is_training):
            logits = factors[:, None, None] * head(problem.features[is_held_out]) + head.prior
            losses = task.losses(logits.flatten(0, 1), targets, problem.class_weights, smoothing)
            fold_losses.setdefault(head.name, []).append(losses.view(len(factors), -1))
            if head.is_preferred:
                preferred.add(head.name)
    if not fold_losses:
        return None
    tables = {name: torch.cat(parts, 1) for name, parts in fold_losses.items()}
    scales = {name: int(table.sum(1).argmin()) for name, table in tables.items()}
    best = _best({name: table[scales[name]] for name, table in tables.items()}, preferred)
    return best, float(factors[scales[best]])


def _best(losses: dict[str, torch.Tensor], preferred: set[str]) -> str:
    """Chooses by each image's held-out loss. The best `preferred` head wins, unless another head
    beats it by a standard error."""
    ranked = sorted(losses, key=lambda name: float(losses[name].mean()))
    favourite = next((name for name in ranked if name in preferred), ranked[0])
    gains = losses[favourite] - losses[ranked[0]]
    is_clear = gains.mean() > gains.std(correction=0) / len(gains) ** 0.5
    return ranked[0] if is_clear else favourite


def deal_folds(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Assigns each image to a fold, stratified by class or value, keeping each group together."""
    keys = np.arange(len(labels)) if groups is None else groups
    _, firsts, units = np.unique(keys, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(firsts)), labels[firsts]))
    return (np.argsort(order) % FOLDS)[units]
