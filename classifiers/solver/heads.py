"""Fits a linear head on frozen features, choosing its kind and strength by cross-validation."""

import bisect
import functools

import numpy as np
import torch

from classifiers.tasks import Classification, Task
from classifiers.tasks.linear_heads import Head, HeadProblem
from classifiers.utils.errors import require
from classifiers.utils.logs import progress_bar

FOLDS = 5
_MAX_VALIDATED = 5000  # the most images that cross-validation uses
_ENOUGH_HELD_OUT = 800  # for a large problem, no further fold is tried after this many images
_SCALES = torch.logspace(-3.5, 1, 46)
_LEAST_SPREAD = 1e-3  # of the features' size. Smaller differences are largely rounding errors.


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
    heads, names, held_out = [], [], torch.full(targets.shape, torch.nan)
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
        if head.held_out is not None:
            held_out[is_known, part.logits] = head.held_out
        names.append(f"{head.name} for {part.name}" if part.name else head.name)
    weights, biases = [head.weight for head in heads], [head.bias for head in heads]
    return Head("; ".join(names), torch.cat(weights), torch.cat(biases), held_out=held_out)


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
    is_signal = variance.mean() > _LEAST_SPREAD**2 * mean.square().mean()
    basis = torch.diag(is_signal / spread)
    # With fewer images than features, project onto the subspace that the images span. A head
    # for a number weighs each feature, so it needs the features as they are.
    if has_classes and len(features) < len(mean):
        basis = basis @ torch.linalg.qr(((features - mean) / spread).T).Q
    problem = HeadProblem((features - mean) @ basis, targets, class_weights, len(mean))
    heads = task.candidate_heads(problem, slice(None))
    if best := _cross_validate(problem, task, groups, _SCALES if has_classes else torch.ones(1)):
        name, scale, held_out = best
        head = next(head for head in heads if head.name == name)
    else:
        head, scale, held_out = max(heads, key=lambda head: head.is_default), 1.0, None
    weight = scale * head.weight @ basis.T
    return Head(
        head.name, weight, scale * head.bias + head.prior - weight @ mean, held_out=held_out
    )


def _cross_validate(
    problem: HeadProblem, task: Task, groups: np.ndarray | None, factors: torch.Tensor
) -> tuple[str, float, torch.Tensor] | None:
    """Returns the best head's name, the best of the `factors` for its logits, and its `held_out`.

    It returns None if no image can be held out.
    """
    folds = torch.from_numpy(deal_folds(task.strata(problem.targets), groups))
    is_used = torch.zeros(len(folds), dtype=torch.bool)
    is_used[np.random.default_rng(0).permutation(len(folds))[:_MAX_VALIDATED]] = True
    # Without smoothing, the scale would grow without limit when every image is predicted right.
    smoothing = 1 / (int(is_used.sum()) + 2)
    is_scored: list[torch.Tensor] = []  # for each fold, its held-out images
    heads: dict[str, list[Head]] = {}  # by name, and then by fold
    with progress_bar(desc="fitting heads", unit=" heads", leave=False) as bar:
        for fold in range(FOLDS):
            is_training, is_held_out = is_used & (folds != fold), is_used & (folds == fold)
            is_held_out &= task.can_validate(problem.targets, problem.targets[is_training])
            if not (is_training.any() and is_held_out.any()):
                continue
            is_scored.append(is_held_out)
            for head in task.candidate_heads(problem, is_training):
                heads.setdefault(head.name, []).append(head)
                bar.update()
            if problem.is_large and sum(int(rows.sum()) for rows in is_scored) >= _ENOUGH_HELD_OUT:
                break
    if not heads:
        return None
    targets = torch.cat([problem.targets[rows] for rows in is_scored])

    def scaled(of_folds: list[Head]) -> tuple[float, torch.Tensor]:
        """Returns a head's best factor, and each held-out image's loss with it."""
        logits = torch.cat([head(problem.features[n]) for head, n in zip(of_folds, is_scored)])

        @functools.cache
        def losses(index: int) -> torch.Tensor:
            scaled_logits = factors[index] * logits + of_folds[0].prior
            return task.losses(scaled_logits, targets, problem.class_weights, smoothing)

        # The loss is convex in the factor, so bisection finds where it stops falling.
        best = bisect.bisect_left(
            range(len(factors) - 1),
            True,
            key=lambda n: bool(losses(n + 1).sum() >= losses(n).sum()),
        )
        return float(factors[best]), losses(best)

    results = {name: scaled(of_folds) for name, of_folds in heads.items()}
    preferred = {name for name, of_folds in heads.items() if of_folds[0].is_preferred}
    best = _best({name: losses for name, (_, losses) in results.items()}, preferred)
    scale, held_out = results[best][0], torch.full(problem.targets.shape, torch.nan)
    for head, rows in zip(heads[best], is_scored):
        held_out[rows] = scale * head(problem.features[rows]) + head.prior
    return best, scale, held_out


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
