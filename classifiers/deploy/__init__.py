"""Using a checkpoint: predicting and exporting."""

from classifiers.deploy.predictor import Prediction, Predictor

__all__ = ["Prediction", "Predictor"]
