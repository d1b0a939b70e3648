"""`Target` describes one column that a model predicts, for numbers and for several outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from classifiers.utils.validation import Finite, Positive, validated

_FAR_OUT = 3  # Tukey's limit for outliers, in interquartile ranges beyond the quartiles


@dataclass(frozen=True)
class Target:
    """One predicted column of a table of labels.

    Attributes:
        name: the column's title.
        task: `single_label` for a column of classes, `multi_label` for a column of 0s and 1s, and
            `regression` for a column of numbers.
        classes: the class names of a `single_label` column, in the order of its logits.
        mean, std: of a `regression` column's training values, with outliers clipped. The network
            predicts `(value - mean) / std`.
        is_whole: all of a `regression` column's training values are whole numbers.
        lowest, highest: the range of those values.
    """

    name: str
    task: Literal["single_label", "multi_label", "regression"]
    classes: tuple[str, ...] = ()
    mean: Finite = 0.0
    std: Positive = 1.0
    is_whole: bool = False
    lowest: Finite | None = None
    highest: Finite | None = None

    @classmethod
    def for_numbers(cls, name: str, values: np.ndarray) -> "Target":
        """Describes a `regression` column by its training values, of which some may be NaN.

        Outliers are clipped, or else a few mistyped values would set the scale of the loss.
        """
        known = values[~np.isnan(values)].astype(np.float64)
        if not len(known):
            return cls(name, "regression")
        usual = known.clip(*outlier_limits(known))
        mean, std, is_whole = float(usual.mean()), float(usual.std()), (known % 1 == 0).all()
        std = std if usual.min() < usual.max() else 1.0
        return cls(name, "regression", mean=mean, std=std, is_whole=bool(is_whole))

    @property
    def is_number(self) -> bool:
        return self.task == "regression"

    @property
    def logit_names(self) -> list[str]:
        """A name for each of the network's outputs that belong to this column."""
        return [f"{self.name}={name}" for name in self.classes] or [self.name]

    @classmethod
    def of(cls, value: "Target | Mapping[str, Any]") -> "Target":
        """Accepts a target, or the result of its `to_dict` as a config holds it."""
        if isinstance(value, Target):
            return value
        return validated(cls, {**value, "classes": list(value.get("classes", ()))}, "targets")

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as plain values, for a checkpoint or a config."""
        return vars(self) | {"classes": list(self.classes)}


def outlier_limits(values: np.ndarray) -> tuple[float, float]:
    """Returns the range outside which a value is an outlier.

    Each distinct value counts once. Otherwise, where most images have one grade, the other grades
    would be outliers.
    """
    low, high = np.quantile(np.unique(values), [0.25, 0.75]).tolist()
    reach = _FAR_OUT * (high - low)
    return low - reach, high + reach
