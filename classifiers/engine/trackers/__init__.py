"""Experiment trackers, for `train.trackers`. Each works in a process of its own.

That keeps a client's waiting, crashes, printing and global state away from training. The process
imports this package, which therefore needs no torch.
"""

from classifiers.engine.trackers.mlflow import MLflow
from classifiers.engine.trackers.tracker import Tracker
from classifiers.engine.trackers.wandb import WandB

TRACKERS = {tracker.package: tracker for tracker in (MLflow, WandB)}

__all__ = ["TRACKERS", "MLflow", "Tracker", "WandB"]
