"""Scoring a model on a dataset, and comparing the scores of two runs."""

from classifiers.evaluation.accuracy import ClassificationAcc
from classifiers.evaluation.loop import evaluate

__all__ = ["ClassificationAcc", "evaluate"]
