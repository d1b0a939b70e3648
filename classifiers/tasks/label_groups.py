"""Describes labels for people: as text, and as groups of images for tables and histograms."""

import math

import numpy as np

from classifiers.checkpoint.card import REGRESSION
from classifiers.checkpoint.targets import Target

_MAX_NUMBER_GROUPS = 12
UNKNOWN = "unknown"


def number_text(value: float | np.floating) -> str:
    """The shortest text that reads back as this number, at the precision of its own type."""
    return np.format_float_positional(value, trim="-")


def label_text(target: Target, label: float | np.floating) -> str:
    """Returns a class's name, a 0 or 1, a number, or the word for an unknown label."""
    if math.isnan(label):
        return UNKNOWN
    return target.classes[int(label)] if target.classes else number_text(label)


def round_step(span: float, count: int) -> float:
    """The smallest of 1, 2 and 5 times a power of ten, of which `count` cover the span."""
    rough = (span if span > 0 else 1) / count
    power = 10 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)


def number_groups(values: np.ndarray) -> dict[str, np.ndarray]:
    """Marks the images of each value if there are few, and otherwise those of each round range.

    A range includes its lower end. Empty groups and unknown values are left out.
    """
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) <= _MAX_NUMBER_GROUPS:
        return {number_text(value): values == value for value in distinct}
    step = round_step(float(distinct[-1]) - float(distinct[0]), _MAX_NUMBER_GROUPS)
    decimals = max(-math.floor(math.log10(step)), 0)
    first, last = (math.floor(float(end) / step) for end in distinct[[0, -1]])
    edges = [f"{n * step:.{decimals}f}" for n in range(first - 1, last + 3)]
    # The edges are compared in the values' own type, so that a float32 0.7 is not below 0.7.
    limits = np.array(edges, values.dtype)
    masks = {
        f"{edges[n]} to under {edges[n + 1]}": (values >= limits[n]) & (values < limits[n + 1])
        for n in range(len(edges) - 1)
    }
    return {name: mask for name, mask in masks.items() if mask.any()}


def label_groups(target: Target, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Marks the images of each class, value or range of one column. Unknown labels are in none."""
    if target.task == REGRESSION:
        return number_groups(labels)
    return {name: labels == number for number, name in enumerate(target.classes or ("0", "1"))}
