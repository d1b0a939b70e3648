"""An evaluation's results: their metrics, tables and report sections, in a file for each task."""

from classifiers.tasks.predictions.base import Measurements, Predictions, ScoredOutput

__all__ = ["Measurements", "Predictions", "ScoredOutput"]
