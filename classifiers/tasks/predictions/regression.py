"""The results of an output that is a number. Everything here is in the user's units."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from classifiers.checkpoint.targets import Target
from classifiers.tasks import metrics
from classifiers.tasks.label_groups import number_groups, number_text
from classifiers.tasks.metrics import format_number
from classifiers.tasks.predictions import paired_tests
from classifiers.tasks.predictions.base import Cells
from classifiers.tasks.predictions.output import OutputPredictions
from classifiers.utils.errors import require


class _Outcomes(NamedTuple):
    column: object
    values: dict[str, tuple[float, float]]  # each image's label and prediction, by its path


@dataclass(kw_only=True)
class RegressionPredictions(OutputPredictions):
    """`labels` and `predicted` are numbers.

    Attributes:
        margins: half the width of each image's prediction interval, if the model is calibrated.
    """

    TITLES: ClassVar = {
        "mae": "mean absolute error",
        "r2": "R²",
        "rmse": "root mean squared error",
        "spearman": "Spearman correlation",
        "quadratic_kappa": "quadratic kappa",
        "interval_coverage": "labels within their interval",
        "interval_width": "width of an interval",
    }
    OPTIONAL = frozenset({"quadratic_kappa", "interval_coverage", "interval_width"})
    PLAIN_NUMBERS = frozenset(TITLES) - {"interval_coverage"}
    LOWER_IS_BETTER = frozenset({"mae", "rmse", "interval_width"})
    PROGRESS_TITLES: ClassVar = {"mae": "MAE", "r2": "R²"}
    CURVE_TITLES: ClassVar = {"mae": "MAE", "rmse": "RMSE", "ema_mae": "EMA MAE"}
    REPORT_WORDS: ClassVar = {
        "curve_title": "Validation error",
        "mistakes_title": "Largest errors",
        "mistakes": "errors",
        "heatmap_subject": "a high value",
        "heatmap_caption": "",
        "if_broken": "there can be no scores",
    }

    margins: np.ndarray | None = None

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """Each prediction minus its label."""
        return self.predicted.astype(float) - self.labels

    @property
    def correct(self) -> np.ndarray:
        return self.errors == 0

    @property
    def is_broken(self) -> np.ndarray:
        return ~np.isfinite(self.predicted)

    def most_disputed(self) -> np.ndarray:
        return np.argsort(-abs(self.errors), kind="stable")

    def explained_logit(self, row: int) -> int:
        return 0

    # Metrics

    def summary(self) -> dict[str, Any]:
        labels, predicted = self.labels.astype(float), self.predicted.astype(float)
        if self.is_broken.any():  # leaving those images out would flatter the model
            predicted = np.full_like(predicted, math.nan)
        errors, target = predicted - labels, self.targets[0]
        scores = {
            "mae": float(abs(errors).mean()),
            "rmse": math.sqrt(np.square(errors).mean()),
            "r2": metrics.r2(labels, predicted),
            "spearman": metrics.spearman(labels, predicted),
        }
        if target.is_whole:
            ends = [end for end in (target.lowest, target.highest) if end is not None]
            low, high = min([labels.min(), *ends]), max([labels.max(), *ends])
            grades = predicted.clip(low, high).round()
            scores["quadratic_kappa"] = metrics.quadratic_kappa(labels, grades)
        if self.margins is not None:
            scores["interval_coverage"] = float((abs(self.errors) <= self.margins).mean())
            scores["interval_width"] = 2 * float(self.margins.mean())
        return scores | self.common_metrics()

    def details(self) -> dict[str, Any]:
        low, high = metrics.mean_interval(abs(self.errors))
        return {
            "mae_ci95": [0.0 if low < 0 else low, high],
            "column": self.targets[0].name,
            "unreadable": self.unreadable,
        }

    @classmethod
    def detail_keys(cls) -> tuple[str, ...]:
        return "mae_ci95", "column", "unreadable"

    @classmethod
    def titles_for(cls, targets: Sequence[Target]) -> dict[str, str]:
        absent = cls.OPTIONAL - ({"quadratic_kappa"} if targets[0].is_whole else set())
        return {name: title for name, title in cls.TITLES.items() if name not in absent}

    def skill(self) -> float:
        return self.summary()["r2"]

    def near_chance(self) -> str:
        # Predictions that are unrelated to the labels seldom reach an R² of 4 / n.
        if (score := self.skill()) <= min(max(4 / len(self), 0.02), 1 / 3):
            return f"its R² is {score:.3f}, and always predicting the mean gives 0"
        return ""

    # The report

    def report_sections(self) -> dict[str, dict[str, Any]]:
        groups = [
            (name, int(mask.sum()), self.predicted[mask].mean(), abs(self.errors[mask]).mean())
            for name, mask in number_groups(self.labels).items()
        ]
        section = {
            "column": self.targets[0].name,
            "labels": self.labels,
            "predicted": self.predicted,
            "margin": None if self.margins is None else float(self.margins.mean()),
            "groups": [(name, size, *map(self._rounded, means)) for name, size, *means in groups],
        }
        return {"numbers.html": section}

    def _rounded(self, value: float) -> str:
        """Keeps the digits that matter, which are those down to a hundredth of the spread."""
        return f"{value:.{max(2 - round(math.log10(self.targets[0].std)), 0)}f}"

    def caption(self, row: int) -> Cells:
        label, prediction = number_text(self.labels[row]), self._rounded(self.predicted[row])
        return {"label": label, "prediction": prediction, "before": "model:"}

    # CSV files

    def cells(self, row: int) -> Cells:
        values = {"label": self.labels[row], "prediction": (value := self.predicted[row])}
        if self.margins is not None:
            margin = value.dtype.type(self.margins[row])
            values |= {"low": value - margin, "high": value + margin}
        return {title: number_text(number) for title, number in values.items()}

    def dispute_cells(self, row: int) -> Cells:
        return {"error": f"{self.errors[row]:.6g}"}

    def class_logits(self, num_logits: int) -> list[int]:
        return []

    # Comparing two runs

    @classmethod
    def read_outcomes(cls, rows: Mapping[str, Cells], results: Mapping[str, Any]) -> Any:
        values = {path: (float(r["label"]), float(r["prediction"])) for path, r in rows.items()}
        return _Outcomes(results.get("column"), values)

    @classmethod
    def compare(cls, a: Any, b: Any) -> dict[str, Any]:
        common = a.values.keys() & b.values.keys()
        require(
            a.column == b.column or all(a.values[path][0] == b.values[path][0] for path in common),
            f"The runs cannot be compared, because one predicts {a.column!r} and the other "
            f"{b.column!r}.",
        )
        return paired_tests.compare_numbers(a.values, b.values)

    @classmethod
    def describe_comparison(cls, result: Mapping[str, Any], titles: Sequence[str]) -> Iterator[str]:
        for side, title in zip("ab", titles):
            mae, r2 = (cls.format_score(name, result[f"{name}_{side}"]) for name in ("mae", "r2"))
            yield f"{side.upper()}  mean absolute error {mae} (R² {r2})  {title}".rstrip()
        difference, low, high = (
            "+" * (value >= 0) + format_number(value)
            for value in (result["difference"], *result["difference_ci95"])
        )
        yield f"B - A: {difference} (95%: {low} to {high}) on {result['num_images']:,} images"
        yield (
            f"{paired_tests.verdict(result['difference'] < 0, result['p_value'])}: A is closer on "
            f"{result['a_closer']:,} and B on {result['b_closer']:,}, p = {result['p_value']:.3g} "
            "(paired t-test of the absolute errors)."
        )
        yield from paired_tests.left_out_warning(result)
