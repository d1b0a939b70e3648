"""What makes a model faster on its device, without changing what it computes."""

import logging

import numpy as np
import torch
from torch import nn

from classifiers.checkpoint import RunRecord
from classifiers.device import Device
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.folding import fold_frozen_batch_norm
from classifiers.modeling.providers import is_known
from classifiers.modeling.weights import network_of

logger = logging.getLogger(__name__)


def uses_channels_last(
    setting: bool | None, device: Device, model: nn.Module, run: RunRecord | None
) -> bool:
    """On a CPU a run keeps its format, since the other one adds in another order. A custom network
    stays contiguous there: its code may call `view` on an activation."""
    if setting is not None:
        return setting
    if device.kind != "cpu":
        return device.is_gpu
    return run.channels_last if run else is_known(network_of(model))


def fold_batch_norm(setting: bool | None, model: nn.Module) -> None:
    """None is: on a CPU, for a network that a provider knows."""
    if not isinstance(model, ClassificationNet):
        return
    by_default = model.device.type == "cpu" and is_known(model.model)
    if (by_default if setting is None else setting) and (
        model.freeze_batch_norm or model.freeze_backbone
    ):
        shape = np.broadcast_to(model.input_size or 224, 2).tolist()
        noise = torch.randn(1, 3, *shape, generator=torch.Generator().manual_seed(0))
        count = fold_frozen_batch_norm(model.model, noise.to(model.device))
        logger.debug(f"{count} frozen BatchNorm layers are folded into their convolutions")
