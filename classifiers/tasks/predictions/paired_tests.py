"""Tests of whether two runs differ by more than noise, on the images that both have scored.

SciPy's statistics are slow to import, so each function imports what it needs.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from classifiers.tasks.metrics import mean_interval, r2
from classifiers.utils.errors import require

Names = frozenset[str]
_NOTHING_IN_COMMON = "The two runs scored no image in common. Evaluate both on the same data."


class Outcome(NamedTuple):
    """One image's true and predicted classes. Neither includes the `unknown` classes."""

    labels: Names
    predicted: Names
    unknown: Names

    @property
    def is_right(self) -> bool:
        return self.labels == self.predicted


def compare_classes(
    a: Mapping[str, Outcome], b: Mapping[str, Outcome], judged: Callable[[Names, Names], Names]
) -> dict[str, Any]:
    """The difference in accuracy, with McNemar's exact test, and the classes that changed."""
    from scipy.stats import binomtest, norm

    pairs = [
        (in_a, in_b)
        for path, in_a in a.items()
        if (in_b := b.get(path)) and (in_a.labels, in_a.unknown) == (in_b.labels, in_b.unknown)
    ]
    require(pairs, _NOTHING_IN_COMMON)
    count = len(pairs)
    only_a = sum(in_a.is_right and not in_b.is_right for in_a, in_b in pairs)
    only_b = sum(in_b.is_right and not in_a.is_right for in_a, in_b in pairs)
    changed = only_a + only_b
    # Agresti and Min's interval for paired proportions adds half an image to each of four cells.
    centre = (only_b - only_a) / (count + 2)
    margin = norm.ppf(0.975) * math.sqrt(((changed + 1) / (count + 2) - centre**2) / (count + 2))

    support = Counter(name for in_a, _ in pairs for name in in_a.labels)
    gained, lost = Counter[str](), Counter[str]()
    for in_a, in_b in pairs:
        for name in judged(in_a.labels, in_a.predicted ^ in_b.predicted):
            (gained if (name in in_b.predicted) == (name in in_a.labels) else lost)[name] += 1
    moved = sorted(
        (name for name in sorted({*gained, *lost}) if gained[name] != lost[name]),
        key=lambda name: -abs(gained[name] - lost[name]),
    )
    return {
        "num_images": count,
        "num_left_out": len({*a, *b}) - count,
        "accuracy_a": sum(in_a.is_right for in_a, _ in pairs) / count,
        "accuracy_b": sum(in_b.is_right for _, in_b in pairs) / count,
        "difference": (only_b - only_a) / count,
        "difference_ci95": [max(centre - margin, -1), min(centre + margin, 1)],
        "only_a_right": only_a,
        "only_b_right": only_b,
        "p_value": float(binomtest(only_b, changed).pvalue) if changed else 1.0,
        "classes": {
            name: {"gained": gained[name], "lost": lost[name], "support": support[name]}
            for name in moved
        },
    }


def compare_numbers(
    a: Mapping[str, tuple[float, float]], b: Mapping[str, tuple[float, float]]
) -> dict[str, Any]:
    """The difference in mean absolute error, with a paired t-test.

    Args:
        a, b: each image's label and prediction, by its path.
    """
    from scipy.stats import ttest_1samp

    rows = [(*a[path], b[path][1]) for path in a if path in b and a[path][0] == b[path][0]]
    require(rows, _NOTHING_IN_COMMON)
    require(
        np.isfinite(rows).all(), "A run has predictions that are not finite, so it has no score."
    )
    labels, predicted_a, predicted_b = np.array(rows).T
    errors_a, errors_b = abs(predicted_a - labels), abs(predicted_b - labels)
    differences = errors_b - errors_a
    if differences.std() > 0:
        p_value = float(ttest_1samp(differences, 0).pvalue)
    else:  # the statistic would divide by zero
        p_value = 0.0 if len(rows) > 1 and differences.any() else 1.0
    return {
        "num_images": len(rows),
        "num_left_out": len({*a, *b}) - len(rows),
        "mae_a": float(errors_a.mean()),
        "mae_b": float(errors_b.mean()),
        "r2_a": r2(labels, predicted_a),
        "r2_b": r2(labels, predicted_b),
        "difference": float(differences.mean()),
        "difference_ci95": mean_interval(differences),
        "a_closer": int((differences > 0).sum()),
        "b_closer": int((differences < 0).sum()),
        "p_value": p_value,
    }


def verdict(is_b_better: bool, p_value: float) -> str:
    better = "B" if is_b_better else "A"
    return f"{better} is better by more than noise" if p_value < 0.05 else "This could be noise"


def left_out_warning(result: Mapping[str, Any]) -> Iterator[str]:
    if result["num_left_out"]:
        yield f"warning: {result['num_left_out']:,} images are in one run only, or relabelled."
