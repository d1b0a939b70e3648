"""Fits the prediction interval of one number, and says what it promises."""

import math
from dataclasses import dataclass, field

import numpy as np

from classifiers.checkpoint import Calibration
from classifiers.data.splits import Split
from classifiers.deploy.decoding import Decoder
from classifiers.deploy.writer import in_digits
from classifiers.solver.evidence import one_of_each_group
from classifiers.solver.intervals import conformal_margin, fewest_images, likely_coverage
from classifiers.utils.errors import Spelling, require


@dataclass(frozen=True)
class Intervals:
    """What the prediction intervals of a number rest on.

    Attributes:
        coverage: the share of new images that they are to cover.
        margin: half their width, in the user's units.
        num_images: the number of images with a known value.
        num_independent: how many of those were counted, which is one for each group.
    """

    coverage: float
    margin: float
    num_images: int
    num_independent: int
    margin_text: str = field(repr=False)

    def __str__(self) -> str:
        low, high = likely_coverage(self.num_independent, self.coverage)
        lines = [
            f"On {self.num_images:,} images, the {100 * self.coverage:g}% prediction interval is "
            f"the predicted value plus or minus {self.margin_text}.",
            f"With 90% confidence, it covers {low:.1%} to {high:.1%} of new images like these.",
        ]
        if self.num_independent < self.num_images:
            lines.append(
                "Images of one group, or copies, are not independent, so one of each of the "
                f"{self.num_independent:,} groups is counted."
            )
        return "\n".join(lines)


def require_unseen(split: Split) -> None:
    """Refuses training images, even if the user has asked to score them."""
    masks = split.trained_on, split.history.in_trained_groups(split.dataset)
    count = np.count_nonzero(np.any([mask for mask in masks if mask is not None], axis=0))
    require(
        not count,
        f"The model was trained on {count:,} of these {len(split.dataset):,} images, or on their "
        "group. Its errors on them are too small, so the prediction intervals would be too narrow. "
        f"Give images that it never saw: use the split val, and leave {split.history.key} unset.",
    )


def fit_intervals(
    decoder: Decoder, errors: np.ndarray, groups: np.ndarray | None, coverage: float
) -> tuple[Calibration, Intervals]:
    """Fits the interval to the absolute `errors` of the images whose value is known.

    Raises:
        UserError: if the images are too few for the coverage.
    """
    rows = one_of_each_group(np.random.default_rng(0).permutation(len(errors)), groups)
    unit = "images" if len(rows) == len(errors) else "groups of images"

    def refusal(say: Spelling) -> str:
        highest = math.floor(100 * len(rows) / (len(rows) + 1)) / 100
        return (
            f"A coverage of {100 * coverage:g}% needs at least {fewest_images(coverage):,} {unit} "
            f"whose {decoder.part.name} is known, but there are {len(rows):,}, so nothing was "
            f"written. Give more {unit} that the model was not trained on"
            + (f", or lower {say.coverage} to {highest:g}." if highest else ".")
        )

    require(len(rows) >= fewest_images(coverage), refusal)
    margin = conformal_margin(errors[rows], coverage)
    report = Intervals(coverage, margin, len(errors), len(rows), in_digits(margin, decoder))
    return Calibration(coverage=coverage, margins=[margin]), report
