"""Warm-up in epochs."""

from fvcore.common.param_scheduler import (
    CompositeParamScheduler,
    LinearParamScheduler,
    ParamScheduler,
)

from classifiers.errors import UserError, require


def with_warmup(
    scheduler: ParamScheduler,
    warmup_epochs: float,
    epochs: float | None,
    warmup_factor: float = 0.01,
) -> ParamScheduler:
    """A linear warm-up, and then the whole of `scheduler`.

    detectron2's `WarmupParamScheduler` overlays the start of its schedule instead, so that a cosine
    never reaches its peak.

    Args:
        warmup_epochs: cut to half of the run, if that is shorter.
        epochs: the length of the run: `"${train.epochs}"`, which the engine works out.
    """
    require(warmup_epochs >= 0, f"warmup_epochs must not be negative, but is {warmup_epochs}.")
    if not warmup_epochs:
        return scheduler
    if not epochs:
        raise UserError("The length of an epoch is unknown. Set train.epochs, or warmup_epochs=0.")
    share, peak = min(warmup_epochs / epochs, 0.5), scheduler(0.0)
    stages = [LinearParamScheduler(warmup_factor * peak, peak), scheduler]
    return CompositeParamScheduler(stages, [share, 1 - share], ["rescaled", "rescaled"])
