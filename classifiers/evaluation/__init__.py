"""Scoring a model, and saying where it is wrong."""

from classifiers.evaluation.accuracy import ClassificationAcc
from classifiers.evaluation.loop import evaluate
from classifiers.evaluation.multi_label import MultiLabelPredictions
from classifiers.evaluation.predictions import Predictions

__all__ = ["ClassificationAcc", "MultiLabelPredictions", "Predictions", "evaluate"]
