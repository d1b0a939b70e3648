"""Uses a trained checkpoint: prediction, calibration and export."""

from classifiers.deploy.predictor import Predictor
from classifiers.runtime.results import (
    MultiOutputPrediction,
    NumberPrediction,
    Prediction,
    ThresholdedPrediction,
)

__all__ = [
    "MultiOutputPrediction",
    "NumberPrediction",
    "Prediction",
    "Predictor",
    "ThresholdedPrediction",
]
