"""Optimizers, schedules and EMA, and the fitting of linear heads, temperatures and thresholds."""

from classifiers.solver.ema import MovingAverage
from classifiers.solver.parameters import parameter_groups
from classifiers.solver.schedules import cosine_by_epoch, with_warmup

__all__ = ["MovingAverage", "cosine_by_epoch", "parameter_groups", "with_warmup"]
