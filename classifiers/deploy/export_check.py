"""Checks that an exported model gives the checkpoint's results, before it is written."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from classifiers.data.images import open_picture
from classifiers.deploy.decoding import Decoder, NumberDecoder, decoder_for
from classifiers.deploy.restore import Restored
from classifiers.runtime import Model
from classifiers.runtime.outputs import result_of
from classifiers.utils.errors import require
from classifiers.utils.sizes import Size, shape_of

_TOLERANCE = 1e-3  # relative to the largest logit, or to 1 if that is larger
_ROUNDING = 2 * torch.finfo(torch.float32).eps  # of a value in the user's units, relative to it
Runner = Callable[[torch.Tensor], list[torch.Tensor]]  # runs an exported model on images


def sample_images(count: int, size: Size) -> torch.Tensor:
    """Returns test images of smooth colour patches.

    Images of pure noise would all look alike to a network, which would hide differences.
    """
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return (255 * F.interpolate(coarse, shape_of(size), mode="bilinear")).to(torch.uint8)


def check_scores(restored: Restored, run: Runner, path: Path) -> float:
    """Returns the largest difference in logits. Raises `UserError` if that is too large.

    Args:
        run: returns the scores, and then any mask of decisions.
    """
    worst, decoder = 0.0, decoder_for(restored.card)
    for count in (1, 5):  # batch sizes other than the traced one
        images = sample_images(count, restored.transform.size)
        with torch.no_grad():
            expected = decoder.calibrated(restored.model((images, None)))
            scores, *masks = run(images)
        error, largest = _difference(decoder, scores, expected)
        require(
            error <= _TOLERANCE * max(largest, 1),
            f"The exported model's logits differ from the checkpoint's by {error:.3g}, so {path} "
            "was not written. Try another format.",
        )
        require(  # use the export's logits, since rounding may cross a threshold
            all(torch.equal(mask, decoder.decisions(scores)) for mask in masks),
            f"The exported model applies the thresholds wrongly, so {path} was not written. "
            "Try another format.",
        )
        worst = max(worst, error)
    return worst


def _difference(
    decoder: Decoder, scores: torch.Tensor, expected: torch.Tensor
) -> tuple[float, float]:
    """Returns the largest difference in logits, and the largest expected logit.

    Numbers are standardised again, so that the check does not depend on their units.
    """
    errors, sizes = (scores - expected).abs(), expected.abs()
    for output in decoder.outputs:
        if isinstance(output, NumberDecoder):
            columns, target = output.part.logits, output.part.task.targets[0]
            beyond_rounding = errors[:, columns] - _ROUNDING * abs(target.mean)
            errors[:, columns] = beyond_rounding.clamp(min=0) / target.std
            sizes[:, columns] = (expected[:, columns] - target.mean).abs() / target.std
    return float(errors.max()), float(sizes.max())


def check_runtime(restored: Restored, model: Model, path: Path, is_exact: bool = True) -> None:
    """Checks the runtime's pixels, its results for given scores, and its unknown images.

    Args:
        is_exact: whether the file should have the checkpoint's features, unlike an int8 file.
    """

    def must(condition: object, subject: str) -> None:
        require(
            condition,
            f"The runtime's {subject} differ from Predictor's, so {path} was not written.",
        )

    height, width = shape_of(restored.transform.size)
    photo = sample_images(1, (2 * height + 1, 3 * width))[0].permute(1, 2, 0).numpy()
    picture = open_picture(b"P6\n%d %d\n255\n" % photo.shape[1::-1] + photo.tobytes())
    ours, theirs = np.empty((2, 3, height, width), np.uint8)
    restored.transform.draw(picture, 0, ours)
    model.draw(picture, theirs)
    must(np.abs(ours.astype(int) - theirs).max() <= 2, "pixels")

    images = sample_images(3, (height, width))
    scores, distances = model.run(images.numpy())
    expected = decoder_for(restored.card).decode([""] * len(scores), torch.from_numpy(scores), 1)
    results = [result_of(model.metadata.outputs, "", row, 1) for row in scores]
    pairs = zip(map(dataclasses.asdict, results), map(dataclasses.asdict, expected))
    must(all(_is_close(*pair) for pair in pairs), "results")
    if restored.ood_features and is_exact:
        network: Any = restored.model
        with torch.no_grad():
            exact = restored.ood_features.distances(network.features(images)).numpy()
        must(np.abs(distances - exact).max() <= _TOLERANCE, "unknown images")


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_close(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_close, one, other))
    return abs(one - other) <= 1e-5 if isinstance(one, float) else one == other
