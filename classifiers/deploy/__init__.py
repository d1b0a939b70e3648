"""Using a checkpoint: predicting and exporting."""

from classifiers.deploy.predictor import Predictor
from classifiers.deploy.results import Prediction, ThresholdedPrediction

__all__ = ["Prediction", "Predictor", "ThresholdedPrediction"]
