"""`ClassPredictions`, the metrics and tables that all tasks with classes share."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from classifiers.tasks.metrics import Counts, class_means, class_table, wilson_interval
from classifiers.tasks.predictions import paired_tests
from classifiers.tasks.predictions.base import Cells
from classifiers.tasks.predictions.output import OutputPredictions
from classifiers.tasks.predictions.paired_tests import Outcome

_CLASSES_IN_REPORT, _CLASSES_IN_COMPARISON = 1000, 10


@dataclass(kw_only=True)
class ClassPredictions(OutputPredictions):
    """The results of an output whose logits stand for classes."""

    # The name of the metric that is the mean of `correct`.
    SHARE_CORRECT: ClassVar[str]

    confidence: np.ndarray

    # Results for each image

    @property
    @abstractmethod
    def label_probability(self) -> np.ndarray:
        """The probability that the model gives to each image's label."""

    @abstractmethod
    def class_masks(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """Marks the images that have one class, and those that it is predicted for.

        An image whose label for that class is unknown is in neither mask.
        """

    def num_known(self, label: int) -> int:
        """The number of images that are known either to have a class or to lack it."""
        return len(self)

    # Metrics

    @abstractmethod
    def class_counts(self) -> Counts:
        """Counts each class's images, predictions and true positives."""

    @abstractmethod
    def against_chance(self) -> tuple[str, float, float]:
        """Returns a metric's title, its value, and the value that guessing would give."""

    @abstractmethod
    def calibration_bins(self) -> np.ndarray:
        """Returns `metrics.bin_sums` over all images together, ignoring any thresholds."""

    @functools.cached_property
    def per_class(self) -> dict[str, dict[str, Any]]:
        return class_table(self.name, self.class_counts(), self.num_known, self.rankings)

    def common_metrics(self) -> dict[str, Any]:
        return class_means(self.per_class) | super().common_metrics()

    def reliability(self) -> list[tuple[float, float, int]]:
        bins = self.calibration_bins().tolist()
        return [(total / size, hits / size, int(size)) for total, hits, size in bins if size]

    def details(self) -> dict[str, Any]:
        confidence, accuracy, sizes = np.array(self.reliability()).T
        return {
            f"{self.SHARE_CORRECT}_ci95": wilson_interval(int(self.correct.sum()), len(self)),
            "calibration_error": float(np.average(abs(confidence - accuracy), weights=sizes)),
            "unreadable": self.unreadable,
            "per_class": self.per_class,
        }

    @classmethod
    def detail_keys(cls) -> tuple[str, ...]:
        return f"{cls.SHARE_CORRECT}_ci95", "calibration_error", "unreadable", "per_class"

    def skill(self) -> float:
        _, score, chance = self.against_chance()
        return (score - chance) / (1 - chance) if chance < 1 else math.nan

    def near_chance(self) -> str:
        title, score, chance = self.against_chance()
        sampling_error = 2 * math.sqrt(chance * (1 - chance) / len(self))
        if chance < 1 and score <= chance + min(max(sampling_error, chance / 10), (1 - chance) / 3):
            return f"its {title} is {score:.1%}, and guessing gives {chance:.1%}"
        return ""

    # The report

    def report_sections(self) -> dict[str, dict[str, Any]]:
        worst_first = sorted(
            self.per_class.items(), key=lambda item: (not item[1]["support"], item[1]["f1"])
        )
        table = {"rows": worst_first[:_CLASSES_IN_REPORT], "num_classes": len(worst_first)}
        return {"class_table.html": table}

    def caption(self, row: int) -> Cells:
        confidence = f"{self.confidence[row]:.1%}"
        return {
            "label": self.cell(self.labels[row]) or "none",
            "prediction": self.cell(self.predicted[row]) or "none",
            "before": self.REPORT_WORDS["prediction_caption"].format(confidence=confidence),
        }

    # CSV files

    @abstractmethod
    def cell(self, label: Any) -> str:
        """Formats one row of `labels` or of `predicted` for a CSV file."""

    @staticmethod
    def parse_cell(cell: str) -> frozenset[str]:
        """Returns the class names in a text that `cell` made."""
        return frozenset([cell])

    def cells(self, row: int) -> Cells:
        return {
            "label": self.cell(self.labels[row]),
            "prediction": self.cell(self.predicted[row]),
            "confidence": f"{self.confidence[row]:.6f}",
        }

    def dispute_cells(self, row: int) -> Cells:
        return {"label_probability": f"{self.label_probability[row]:.6f}"}

    # Comparing two runs

    @staticmethod
    def classes_judged(labels: frozenset[str], changed: frozenset[str]) -> frozenset[str]:
        """Of the classes that only one of two runs predicts for an image, returns those that
        `compare` counts as having gained or lost the image."""
        return labels & changed

    @classmethod
    def read_outcomes(cls, rows: Mapping[str, Cells], results: Mapping[str, Any]) -> Any:
        def outcome(row: Cells) -> Outcome:
            unknown = cls.parse_cell(row["unknown"]) if "unknown" in row else frozenset()
            predicted = cls.parse_cell(row["prediction"]) - unknown
            return Outcome(cls.parse_cell(row["label"]), predicted, unknown)

        return {path: outcome(row) for path, row in rows.items()}

    @classmethod
    def compare(cls, a: Any, b: Any) -> dict[str, Any]:
        return paired_tests.compare_classes(a, b, cls.classes_judged)

    @classmethod
    def describe_comparison(cls, result: Mapping[str, Any], titles: Sequence[str]) -> Iterator[str]:
        for side, title in zip("ab", titles):
            scores = f"{cls.SHARE_CORRECT.replace('_', ' ')} {result[f'accuracy_{side}']:.2%}"
            for name, short_title in cls.COMPARED_TITLES.items():
                if (value := result.get(f"{name}_{side}")) is not None:
                    scores += f" ({short_title} {value:.2%})"
            yield f"{side.upper()}  {scores}  {title}".rstrip()
        low, high = (100 * bound for bound in result["difference_ci95"])
        yield (
            f"B - A: {100 * result['difference']:+.2f} points (95%: {low:+.2f} to {high:+.2f}) "
            f"on {result['num_images']:,} images"
        )
        yield (
            f"{paired_tests.verdict(result['difference'] > 0, result['p_value'])}: only A is right "
            f"on {result['only_a_right']:,} and only B on {result['only_b_right']:,}, "
            f"p = {result['p_value']:.3g} (McNemar's paired test)."
        )
        yield from paired_tests.left_out_warning(result)
        yield "Classes that moved most:" if result["classes"] else "No class moved."
        for name, row in list(result["classes"].items())[:_CLASSES_IN_COMPARISON]:
            yield f"  {row['gained'] - row['lost']:+4d} of {row['support']:<6,}{name}"
