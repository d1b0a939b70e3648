"""Using a checkpoint: predicting and exporting."""

from classifiers.deploy.predictor import MultiLabelPrediction, Prediction, Predictor

__all__ = ["MultiLabelPrediction", "Prediction", "Predictor"]
