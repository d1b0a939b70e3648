"""Turns an exported model's scores into results.

The tasks of the training package make the same decisions with PyTorch. `classifiers export` checks
that the two agree, for every file that it writes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import require
from .results import (
    MultiOutputPrediction,
    NumberPrediction,
    Prediction,
    ThresholdedPrediction,
)

_TASKS = ("single_label", "multi_label", "regression")


@dataclass(frozen=True)
class Output:
    """One thing that a model predicts: a class, several labels, or a number.

    Attributes:
        name: its column's title, which is empty for the only output of a model of classes.
        columns: its place among the scores.
        classes: empty for a number, for a 0/1 column, and if the model names no classes.
        thresholds: the probability from which each class is predicted, or NaN for the usual rule.
        margin: half the width of a number's interval.
    """

    name: str
    task: str
    columns: slice
    classes: Sequence[str]
    thresholds: np.ndarray | None
    margin: float | None

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.task == "multi_label":
            return np.exp(-np.logaddexp(0, -logits))
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns a mask of one image's predicted classes."""
        limits = np.float32("nan") if self.thresholds is None else self.thresholds
        passes, is_free = probabilities >= limits, np.isnan(limits)
        if self.task == "multi_label":
            return passes | (is_free & (probabilities > 0.5))
        # The likeliest class that reaches its threshold, or else the likeliest that has none.
        ranks = np.where(passes, probabilities + 2, np.where(is_free, probabilities, -1))
        return (np.arange(len(ranks)) == ranks.argmax()) & (ranks >= 0)

    def result(self, path: str, scores: np.ndarray, top_k: int) -> Prediction:
        """Returns the result for one image, given all of its scores."""
        if self.task == "regression":
            return number_result(path, float(scores[self.columns][0]), self.margin)
        probabilities = self.probabilities(scores[self.columns])
        decided, classes = self.decisions(probabilities), self.classes
        if self.task == "multi_label":
            confidence = np.where(decided, probabilities, 1 - probabilities).min()
        else:
            confidence = probabilities[decided if decided.any() else ...].max()
        has_labels = self.thresholds is not None
        if self.task == "multi_label" and self.name:  # a 0/1 column
            probabilities = np.concatenate([1 - probabilities, probabilities])
            decided, classes = np.concatenate([~decided, decided]), ["0", "1"]
        elif self.task == "multi_label":
            has_labels = True
        least_confidence = float(confidence) if has_labels else None
        return class_result(path, classes, probabilities, decided, top_k, least_confidence)


def outputs_of(
    task: str,
    classes: Sequence[str],
    targets: Sequence[Mapping[str, Any]],
    calibration: Mapping[str, Any],
) -> list[Output]:
    """Describes each output of a model, from the values of its metadata."""
    require(
        task in (*_TASKS, "multi_output"),
        f"The runtime knows only the built-in tasks, and this model's is {task!r}.",
    )

    def output(name: str, task: str, columns: slice, classes: Sequence[str]) -> Output:
        limits = np.array((calibration.get("thresholds") or [])[columns], np.float32)
        margins = (calibration.get("margins") or [])[columns] or [None]
        thresholds = None if np.isnan(limits).all() else limits
        return Output(name, task, columns, classes, thresholds, margins[0])

    if task != "multi_output":
        return [output("", task, slice(None), classes)]
    outputs, start = [], 0
    for target in targets:
        columns = slice(start, start := start + max(len(target["classes"]), 1))
        outputs.append(output(target["name"], target["task"], columns, target["classes"]))
    return outputs


def result_of(outputs: Sequence[Output], path: str, scores: np.ndarray, top_k: int) -> Prediction:
    """Returns one image's result for a model with these outputs."""
    results = {output.name: output.result(path, scores, top_k) for output in outputs}
    return results.get("") or MultiOutputPrediction(path, outputs=results)


def number_result(path: str, value: float, margin: float | None) -> NumberPrediction:
    interval = None if margin is None else (value - margin, value + margin)
    return NumberPrediction(path, value=value, interval=interval)


def class_result(
    path: str,
    classes: Sequence[str],
    probabilities: np.ndarray,
    decided: np.ndarray,
    top_k: int,
    least_confidence: float | None,
) -> Prediction:
    """Lists the `top_k` likeliest classes of one image, and any others that are `decided`.

    Args:
        least_confidence: None if the prediction is simply the likeliest class.
    """

    def named(numbers: np.ndarray) -> list[str]:
        return [classes[n] if classes else str(n) for n in numbers.tolist()]

    order = np.argsort(-probabilities, kind="stable")  # ties are broken as in argmax
    shown = order[decided[order] | (np.arange(len(order)) < top_k)]
    result = Prediction(path, named(shown), probabilities[shown].tolist())
    if least_confidence is None:
        return result
    labels = named(np.flatnonzero(decided))
    return ThresholdedPrediction(**vars(result), labels=labels, least_confidence=least_confidence)
