"""Conformal intervals, against simulation and known answers."""

import numpy as np
import pytest

from classifiers import UserError
from classifiers.solver.intervals import (
    conformal_margin,
    fewest_images,
    likely_coverage,
    parse_coverage,
)


@pytest.mark.parametrize(
    "count, coverage, rank",
    [(9, 0.9, 9), (19, 0.9, 18), (20, 0.9, 19), (99, 0.55, 55), (100, 0.95, 96), (1, 0.5, 1)],
)
def test_the_margin_is_the_error_of_the_corrected_rank(count, coverage, rank):
    errors = np.random.default_rng(0).permutation(count) + 1.0
    assert conformal_margin(errors, coverage) == rank


def test_the_fewest_images():
    assert [fewest_images(share) for share in (0.5, 0.8, 0.9, 0.95, 0.99)] == [1, 4, 9, 19, 99]


@pytest.mark.parametrize("count", [9, 15, 99])
def test_the_coverage_holds_with_few_images(count):
    """The errors are uniform from 0 to 1, so a margin is its own true coverage."""
    draws = np.random.default_rng(0).random((4000, count))
    coverages = np.array([conformal_margin(errors, 0.9) for errors in draws])
    assert 0.897 < coverages.mean() < 0.9 + 1 / (count + 1)
    assert np.quantile(draws, 0.9, axis=1).mean() < 0.895  # without the correction
    expected = np.quantile(coverages, [0.05, 0.95])
    assert likely_coverage(count, 0.9) == pytest.approx(expected, abs=0.01)


def test_a_coverage_is_a_share_or_a_percentage():
    assert [parse_coverage(x) for x in (0.9, "0.8", "57%", "99.9%")] == [0.9, 0.8, 0.57, 0.999]
    for wrong in (0, 1, 90, "100%", "nan", "most", True):
        with pytest.raises(UserError, match=r"such as 0\.9 or 90%"):
            parse_coverage(wrong)
