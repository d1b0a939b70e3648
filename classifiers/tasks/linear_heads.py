"""Ways to fit a linear head on frozen features. Each task chooses which of them to try."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from classifiers.checkpoint.targets import outlier_limits

_SHRINKAGES = (0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)
_PENALTIES = (300, 30, 3, 0.3)  # added to the summed loss; each fit starts from the one before
_DEFAULT_PENALTY = 3
_RIDGE_PENALTIES = tuple(10 ** (n / 4) for n in range(-16, 13))  # times the number of features


@dataclass(frozen=True)
class Head:
    """A linear layer.

    Attributes:
        name: says how the head was fitted, for the log.
        prior: what the class sizes add to the logits. Unlike the logits, it is never rescaled.
        is_preferred: this kind of head is chosen unless another is clearly better.
        is_default: this head is chosen when there are too few images to cross-validate.
        held_out: once it is chosen, each image's logits from the fold that did not fit on it. They
            are NaN for an image that was in no such fold.
    """

    name: str
    weight: torch.Tensor
    bias: torch.Tensor
    prior: torch.Tensor | float = 0.0
    is_preferred: bool = False
    is_default: bool = False
    held_out: torch.Tensor | None = None

    def __call__(self, features: torch.Tensor) -> torch.Tensor:
        return features @ self.weight.T + self.bias


@dataclass(frozen=True)
class HeadProblem:
    """The data that a head is fitted on, with a row for each image.

    Attributes:
        features: standardised, and possibly projected to fewer dimensions.
        width: the number of features before that projection.
    """

    features: torch.Tensor
    targets: torch.Tensor
    class_weights: torch.Tensor | None
    width: int

    @property
    def is_large(self) -> bool:
        """Whether a logistic regression takes seconds, so that shortcuts are worth taking."""
        return self.features.numel() * self.targets.shape[1] > 2e8


def logistic_regressions(
    problem: HeadProblem,
    rows: torch.Tensor | slice,
    loss_function: Callable[..., torch.Tensor],
    terms_per_image: int,
    labels: torch.Tensor | None = None,
) -> Iterator[Head]:
    """Minimises a task's loss with L-BFGS, for each of several L2 penalties.

    Args:
        terms_per_image: the number of terms that an image's loss is the mean of.
        labels: the problem's targets, in a form for which the loss is quicker to compute.
    """
    features = problem.features[rows]
    targets = (problem.targets if labels is None else labels)[rows]
    weight = nn.Parameter(torch.zeros(problem.targets.shape[1], features.shape[1]))
    bias = nn.Parameter(torch.zeros(len(weight)))
    for penalty in _PENALTIES:
        solver = torch.optim.LBFGS(
            [weight, bias],
            max_iter=60,
            history_size=10,
            line_search_fn="strong_wolfe",
            tolerance_change=1e-4 if problem.is_large else 1e-9,
        )

        def objective(penalty: float = penalty) -> torch.Tensor:
            weight.grad = bias.grad = None
            losses = loss_function((features @ weight.T).add_(bias), targets, problem.class_weights)
            total = terms_per_image * losses.sum() + penalty / 2 * weight.square().sum()
            mean = total / len(losses)
            mean.backward()
            return mean.detach()

        solver.step(objective)
        yield Head(
            f"logistic regression with penalty {penalty}",
            weight.detach().clone(),
            bias.detach().clone(),
            is_default=penalty == _DEFAULT_PENALTY,
        )


def discriminants(problem: HeadProblem, rows: torch.Tensor | slice) -> Iterator[Head]:
    """Fits linear discriminant analysis (LDA), for several shrinkages of the covariance.

    These heads are preferred, because they hold up better on images unlike the training images.
    """
    class_weights = 1 if problem.class_weights is None else problem.class_weights
    log_sizes = (problem.targets.sum(0) * class_weights).clamp(min=1e-9).log()
    prior = log_sizes - log_sizes.max()

    features, targets = problem.features[rows], problem.targets[rows]
    sizes = targets.sum(0)
    means = targets.T @ features / sizes.clamp(min=1e-9)[:, None]
    residuals = features - targets @ means
    values, vectors = torch.linalg.eigh((residuals.T @ residuals).double() / len(features))
    mean_variance = max(float(values.sum()) / problem.width, 1e-3)
    rotated_means = means.double() @ vectors
    mean_errors = _MeanErrors(residuals.double() @ vectors, sizes, targets @ sizes)
    for shrinkage in _SHRINKAGES:
        shrunk_values = (1 - shrinkage) * values + shrinkage * mean_variance
        weight = (rotated_means / shrunk_values @ vectors.T).float()
        bias = (mean_errors(shrunk_values, shrinkage) - (weight * means).sum(1)) / 2
        yield Head(f"LDA with shrinkage {shrinkage}", weight, bias, prior, is_preferred=True)


class _MeanErrors:
    """Estimates what the noise in each class's mean adds to an image's squared distance from it.

    The mean of few images is noisy, so it lies further from every new image. Without this
    correction, LDA would hardly ever choose a class that has fewer images than the others.

    Args:
        residuals: each image's difference from its class's mean, along the covariance's axes.
        sizes, own_sizes: the number of images in each class, and in each image's class.
    """

    def __init__(
        self, residuals: torch.Tensor, sizes: torch.Tensor, own_sizes: torch.Tensor
    ) -> None:
        self._count = len(residuals)
        self._squares = (residuals.square() * (own_sizes / (own_sizes - 1))[:, None])[own_sizes > 1]
        self._shares = torch.where(sizes > 0, 1 / sizes - 1 / sizes.max(), 0)  # only gaps matter

    def __call__(self, variances: torch.Tensor, shrinkage: float) -> torch.Tensor:
        distances = self._squares @ (1 / variances)
        # The Sherman-Morrison formula takes each image out of the covariance, as a new one is.
        held_out = distances / (1 - (1 - shrinkage) * distances / self._count).clamp(min=1e-6)
        return float(held_out.sum()) / max(len(held_out), 1) * self._shares


def ridge_regressions(problem: HeadProblem, rows: torch.Tensor | slice) -> Iterator[Head]:
    """Fits least squares to one number, for each of several L2 penalties.

    If some values lie far from the rest, each head is also fitted with those values clipped, since
    one mistyped number could otherwise spoil it.
    """
    features, values = problem.features[rows], problem.targets[rows, 0]
    limits = outlier_limits(problem.targets.numpy())
    yield from _ridge_path(features, values, "")
    if not problem.targets.clamp(*limits).equal(problem.targets):
        yield from _ridge_path(features, values.clamp(*limits), " and outliers clipped")


def _ridge_path(features: torch.Tensor, values: torch.Tensor, note: str) -> Iterator[Head]:
    """A feature is penalised less the more it correlates with the values, as in adaptive ridge."""
    centre, mean = features.mean(0), values.mean()
    inputs, values = (features - centre).double(), (values - mean).double()
    relevance = (values @ inputs).abs() + 1e-12
    relevance += relevance.mean()
    relevance /= relevance.square().mean().sqrt()
    inputs *= relevance
    # The eigenvectors are those of the smaller of the two Gram matrices.
    if len(inputs) < inputs.shape[1]:
        variances, vectors = torch.linalg.eigh(inputs @ inputs.T)
        rotated, directions = values @ vectors, inputs.T @ vectors
    else:
        variances, directions = torch.linalg.eigh(inputs.T @ inputs)
        rotated = values @ inputs @ directions
    for share in _RIDGE_PENALTIES:
        penalty = share * inputs.shape[1]
        weight = (directions @ (rotated / (variances + penalty)) * relevance).float()[None]
        name = f"ridge regression with penalty {penalty:.4g}{note}"
        yield Head(name, weight, mean - weight @ centre, is_default=share == 1)
