"""Parameter groups, schedules and the moving average of the weights."""

from classifiers.solver.ema import MovingAverage
from classifiers.solver.parameters import parameter_groups
from classifiers.solver.schedules import with_warmup

__all__ = ["MovingAverage", "parameter_groups", "with_warmup"]
