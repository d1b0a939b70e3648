"""Orders unlabelled images by how much a label for each would teach.

An image is covered as far as it resembles an image that is already chosen. Each pick is the one
that adds the most coverage, so the first ones lie at the centres of large clusters, and later ones
differ from them. As labels accumulate, the images that the head is unsure of count for more. See
Bae et al., "Uncertainty Herding" (ICLR 2025), and Gupte et al., "Revisiting Active Learning in the
Era of Vision Foundation Models" (TMLR 2024).
"""

from collections.abc import Iterator

import torch
from torch.nn import functional as F

_MAX_COVERED = 5000  # coverage is measured on so many of the images
_BLOCK = 256
_LABELS_FOR_HALF = 10  # with so many labels for each class, uncertainty has half of the weight


def weights_by_doubt(confidences: torch.Tensor, labels_per_class: float) -> torch.Tensor:
    """Weighs the images by the rank of the head's doubt, as far as the head can be trusted."""
    share = labels_per_class / (labels_per_class + _LABELS_FOR_HALF)
    ranks = confidences.argsort(descending=True, stable=True).argsort() / len(confidences)
    return 1 - share + share * ranks


def in_picking_order(
    candidates: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor | None = None
) -> Iterator[int]:
    """Yields the rows of `candidates`, best first. Each counts as chosen once it is yielded.

    Args:
        candidates: the features of the unlabelled images, in random order.
        chosen: the features of the labelled images. There may be none.
        weights: how much it is worth to cover each candidate. By default, all are equal.
    """
    centre = (candidates.sum(0) + chosen.sum(0)) / (len(candidates) + len(chosen))
    units = F.normalize(candidates - centre)
    points = units[:_MAX_COVERED]
    weights = (torch.ones(len(points)) if weights is None else weights)[:_MAX_COVERED]
    coverage = torch.full((len(points),), -1.0)
    for block in chosen.split(_BLOCK) if len(chosen) else ():
        coverage = coverage.maximum((F.normalize(block - centre) @ points.T).amax(0))
    # A gain can only fall, so an old one is an upper bound, and few need computing again.
    gains = torch.full((len(units),), torch.inf)
    for remaining in range(len(units), 0, -1):
        is_fresh = torch.zeros(len(units), dtype=torch.bool)
        while not is_fresh[best := int(gains.argmax())]:
            rows = gains.masked_fill(is_fresh, -1).topk(min(_BLOCK, remaining)).indices
            rows = rows[gains[rows] >= 0]
            gains[rows] = (units[rows] @ points.T - coverage).clamp_(min=0) @ weights
            is_fresh[rows] = True
        coverage, gains[best] = coverage.maximum(points @ units[best]), -torch.inf
        yield best
