"""Learning-rate schedules whose lengths are given in epochs."""

import math
from collections.abc import Callable

from fvcore.common.param_scheduler import (
    CompositeParamScheduler,
    LinearParamScheduler,
    ParamScheduler,
)

from classifiers.utils.errors import UserError, require


def with_warmup(
    scheduler: ParamScheduler,
    warmup_epochs: float,
    epochs: float | None,
    warmup_factor: float = 0.01,
) -> ParamScheduler:
    """Returns a schedule that warms up linearly and then runs the whole of `scheduler`.

    detectron2's `WarmupParamScheduler` replaces the start of its schedule instead, so a cosine
    never reaches its peak.

    Args:
        scheduler: the schedule to run after the warm-up.
        warmup_epochs: the length of the warm-up. It is limited to half of the run.
        epochs: the length of the run. Pass `"${train.epochs}"`, which the engine fills in.
        warmup_factor: the starting rate, as a fraction of the rate at the end of the warm-up.

    Raises:
        UserError: if `warmup_epochs` is negative, or a warm-up is wanted and `epochs` is unknown.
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
    """Returns timm's cosine schedule, as a function from progress (0 to 1) to a multiplier.

    The rate changes once per epoch, and the warm-up replaces the start of the cosine.

    Args:
        epochs: the length of the run. Pass `"${train.epochs}"`, which the engine fills in.
        warmup_epochs: the length of the warm-up. It is limited to half of the run.
        warmup_factor: the multiplier at the start of the warm-up.
        end_factor: the multiplier that the cosine decays towards.

    Raises:
        UserError: if a value is negative or `epochs` is unknown.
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
