"""An exponential moving average of a model's weights and buffers."""

import copy

import torch
from torch import nn


class MovingAverage:
    """Keeps an exponential moving average (EMA) of a model in the attribute `model`.

    Update `n` keeps the fraction `min(decay, (1 + n) / (10 + n))` of the average, so that the
    random initial weights fade even in a short run. The weights are read through `state_dict()`,
    where IPEX presents them unpacked and in fp32.

    Args:
        model: the model to copy as the starting point.
        decay: the largest fraction of the average that an update keeps.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        # SyncBatchNorm holds a process group, which cannot be copied.
        groups = (getattr(module, "process_group", None) for module in model.modules())
        self.model = (
            copy.deepcopy(model, {id(group): group for group in groups if group})
            .requires_grad_(False)
            .eval()
        )
        self.decay, self.updates = decay, 0
        self._state = self.model.state_dict()

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        """Moves the average towards the current weights of `model`."""
        decay = min(self.decay, (1 + self.updates) / (10 + self.updates))
        averages, values, seen = [], [], set()
        for key, value in model.state_dict().items():
            average = self._state[key]
            if not torch.is_tensor(average) or average.data_ptr() in seen:  # tied weights
                continue
            seen.add(average.data_ptr())
            if average.is_floating_point():
                averages.append(average)
                values.append(value.to(average.dtype))
            else:
                average.copy_(value)
        torch._foreach_lerp_(averages, values, 1 - decay)
        self.updates += 1
