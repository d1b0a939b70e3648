"""Split conformal prediction: how far a predicted number may be from the truth.

If the calibration images and a new image come from one source, the new image's error is equally
likely to have any rank among theirs. So it is at most the k-th smallest of n errors with a
probability of k / (n + 1), whatever the model and the distribution of its errors.
"""

import math
from fractions import Fraction

import numpy as np
from scipy.special import betaincinv

from classifiers.utils.errors import require

DEFAULT_COVERAGE = 0.9


def parse_coverage(given: float | str) -> float:
    """Accepts a share, such as 0.9, or a percentage, such as `90%`."""
    text = str(given).strip()
    try:
        coverage = round(float(text.removesuffix("%")) / (100 if text.endswith("%") else 1), 12)
    except ValueError:
        coverage = math.nan
    require(
        0 < coverage < 1,
        f"The coverage must be above 0 and below 1, such as 0.9 or 90%; not {given!r}.",
    )
    return coverage


def fewest_images(coverage: float) -> int:
    """Returns the fewest images whose largest error reaches the coverage."""
    return math.ceil(_exact(coverage) / (1 - _exact(coverage)))


def conformal_margin(errors: np.ndarray, coverage: float) -> float:
    """Returns the half width of the interval, from at least `fewest_images` absolute errors."""
    return float(np.sort(errors)[_rank(len(errors), coverage) - 1])


def likely_coverage(count: int, coverage: float) -> tuple[float, float]:
    """Returns the range that holds the true coverage in nine of ten calibrations on `count` images.

    The true coverage of the k-th smallest of n errors has the distribution Beta(k, n + 1 - k).
    """
    rank = _rank(count, coverage)
    low, high = betaincinv(rank, count + 1 - rank, [0.05, 0.95]).tolist()
    return low, high


def _rank(count: int, coverage: float) -> int:
    return math.ceil((count + 1) * _exact(coverage))


def _exact(coverage: float) -> Fraction:
    """The decimal number that was meant. In floats, 0.9 / (1 - 0.9) is above 9."""
    return Fraction(str(coverage))
