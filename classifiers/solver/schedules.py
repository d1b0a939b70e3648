"""Schedules that count in epochs."""

import math
from collections.abc import Callable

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


def cosine_by_epoch(
    epochs: float | None,
    warmup_epochs: float = 0,
    warmup_factor: float = 0.0,
    end_factor: float = 0.0,
) -> Callable[[float], float]:
    """timm's cosine: the rate changes once an epoch, and the warm-up replaces the cosine's start.

    Args:
        epochs: the length of the run: `"${train.epochs}"`, which the engine works out.
        warmup_epochs: cut to half of the run, if that is shorter.
    """
    require(
        min(warmup_epochs, warmup_factor, end_factor) >= 0,
        "warmup_epochs, warmup_factor and end_factor must not be negative.",
    )
    if not epochs:
        raise UserError("The length of an epoch is unknown. Set train.epochs.")
    warmup = min(warmup_epochs, epochs // 2)

    def multiplier(progress: float) -> float:
        epoch = math.floor(progress * epochs + 1e-9)
        if epoch < warmup:
            return warmup_factor + (1 - warmup_factor) * epoch / warmup
        return end_factor + (1 - end_factor) * (1 + math.cos(math.pi * epoch / epochs)) / 2

    return multiplier
