"""What happens between steps. `do_train` lists the hooks in the order they need."""

from classifiers.engine.hooks.advice import Advice
from classifiers.engine.hooks.evaluation import Evaluation, Report
from classifiers.engine.hooks.known import StoreKnownImages, plain_copy
from classifiers.engine.hooks.saving import Begin, Checkpoints, StopOnSignal
from classifiers.engine.hooks.tracking import Tracking, build_trackers
from classifiers.engine.hooks.weights import Averaging, LearningRate
from classifiers.engine.hooks.writing import Logging

__all__ = [
    "Advice",
    "Averaging",
    "Begin",
    "Checkpoints",
    "Evaluation",
    "LearningRate",
    "Logging",
    "Report",
    "StopOnSignal",
    "StoreKnownImages",
    "Tracking",
    "build_trackers",
    "plain_copy",
]
