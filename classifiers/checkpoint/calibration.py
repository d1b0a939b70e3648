"""`Calibration` holds a model's temperatures, thresholds and prediction intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from classifiers.utils.validation import Finite, InvalidValue, Positive, Rule, Share

Margin = Annotated[Finite, Rule("0 or more", lambda margin: margin >= 0)]


@dataclass(frozen=True)
class Calibration:
    """What `classifiers calibrate` has fitted. Each list has one item for each logit.

    Attributes:
        temperature: the logits are divided by it.
        thresholds: the probability from which each class is predicted. A class with None is
            decided as if there were no calibration. See `Task.decisions`.
        aim: what the thresholds were chosen for, in words.
        temperatures: takes the place of `temperature` in a model with several outputs. The logits
            of one output share a value, which is 1 for a number.
        coverage: the share of new images whose true value lies within its prediction interval.
        margins: a number's interval is its predicted value plus or minus this, in the user's
            units. A class has None.
    """

    temperature: Positive = 1.0
    thresholds: Sequence[Share | None] | None = None
    aim: str | None = None
    temperatures: Sequence[Positive] | None = None
    coverage: Share | None = None
    margins: Sequence[Margin | None] | None = None

    def scaled(self, logits: torch.Tensor) -> torch.Tensor:
        """Divides each logit by its temperature."""
        if self.temperatures:
            return logits / logits.new_tensor(self.temperatures)
        return logits / self.temperature

    def part(self, columns: slice) -> "Calibration":
        """Returns the calibration of the one output whose logits are in `columns`."""
        thresholds, margins = _part(self.thresholds, columns), _part(self.margins, columns)
        return Calibration(
            self.temperatures[columns][0] if self.temperatures else self.temperature,
            thresholds,
            self.aim if thresholds else None,
            coverage=self.coverage if margins else None,
            margins=margins,
        )

    @classmethod
    def joined(cls, parts: Sequence["Calibration"], sizes: Sequence[int]) -> "Calibration":
        """Combines the calibrations of several outputs, which have `sizes` logits each."""
        pairs = list(zip(parts, sizes, strict=True))
        thresholds = [limit for part, size in pairs for limit in part.thresholds or [None] * size]
        margins = [part.margin for part, size in pairs for _ in range(size)]
        return cls(
            thresholds=_part(thresholds, slice(None)),
            aim=next((part.aim for part in parts if part.aim), None),
            temperatures=[part.temperature for part, size in pairs for _ in range(size)],
            coverage=next((part.coverage for part in parts if part.coverage), None),
            margins=_part(margins, slice(None)),
        )

    @property
    def margin(self) -> float | None:
        """Half the width of the interval, in the calibration of a single number."""
        return self.margins[0] if self.margins else None

    def check(self, num_logits: int) -> None:
        """Raises `InvalidValue` unless this can be the calibration of `num_logits` logits."""
        for name in ("thresholds", "temperatures", "margins"):
            if (values := getattr(self, name)) is not None and len(values) != num_logits:
                raise InvalidValue(f"calibration.{name} must have one item for each class")
        if (self.coverage is None) != (self.margins is None):
            raise InvalidValue("calibration must have both coverage and margins, or neither")

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields. Those for numbers and several outputs are left out if unused."""
        always = ("temperature", "thresholds", "aim")
        return {k: v for k, v in vars(self).items() if k in always or v is not None}

    def __str__(self) -> str:
        parts = []
        if not (self.margins and None not in self.margins):  # the model has classes
            parts.append(
                "a temperature for each output with classes"
                if self.temperatures
                else f"temperature {self.temperature:g}"
            )
        if self.aim:
            parts.append(f"thresholds for {self.aim}")
        if self.coverage:
            parts.append(f"{100 * self.coverage:g}% prediction intervals")
        return ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _part(values: Sequence[float | None] | None, columns: slice) -> list[float | None] | None:
    """Returns the values in `columns`, or None if they are all None."""
    chosen = list((values or ())[columns])
    return chosen if any(value is not None for value in chosen) else None
