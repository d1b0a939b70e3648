"""Hooks that run between training steps. `do_train` registers them in the required order."""

from classifiers.engine.hooks.advice import Advice
from classifiers.engine.hooks.blending import BlendWithStart
from classifiers.engine.hooks.evaluation import Evaluation, FinalEvaluation, Report
from classifiers.engine.hooks.ood_features import StoreOODFeatures, plain_copy
from classifiers.engine.hooks.saving import Begin, Checkpoints, StopOnSignal
from classifiers.engine.hooks.tracking import Tracking, build_trackers
from classifiers.engine.hooks.waiting import WaitForRanks
from classifiers.engine.hooks.weights import Averaging, LearningRate, SkipSteps
from classifiers.engine.hooks.writing import Logging

__all__ = [
    "Advice",
    "Averaging",
    "Begin",
    "BlendWithStart",
    "Checkpoints",
    "Evaluation",
    "FinalEvaluation",
    "LearningRate",
    "Logging",
    "Report",
    "SkipSteps",
    "StopOnSignal",
    "StoreOODFeatures",
    "Tracking",
    "WaitForRanks",
    "build_trackers",
    "plain_copy",
]
