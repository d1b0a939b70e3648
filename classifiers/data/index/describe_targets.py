"""Describes a dataset's numbers and outputs in one line, for the log and for refusals."""

from collections.abc import Sequence

import numpy as np

from classifiers.checkpoint import Target
from classifiers.utils.errors import some_of


def describe_targets(targets: Sequence[Target], labels: np.ndarray) -> str:
    """`labels` has a row for each image. A column comes out as `'kind' (5 classes; 2 unknown)`."""
    return some_of(map(_describe, targets, labels.T), 8)


def _describe(target: Target, column: np.ndarray) -> str:
    known = column[~np.isnan(column)]
    if not len(known):
        return f"{target.name!r} (unknown)"
    if target.task == "regression":
        values = f"numbers from {known.min():g} to {known.max():g}"
    elif target.task == "multi_label":
        values = f"{int(known.sum()):,} yes, {int((known == 0).sum()):,} no"
    else:
        values = f"{(count := len(np.unique(known))):,} class{'es' * (count > 1)}"
    unknown = f"; {len(column) - len(known):,} unknown" if len(known) < len(column) else ""
    return f"{target.name!r} ({values}{unknown})"
