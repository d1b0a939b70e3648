"""Decides when to use two speed-ups: the channels-last memory format and BatchNorm folding."""

import logging

import numpy as np
import torch
from torch import nn

from classifiers.checkpoint import RunRecord
from classifiers.device import Device
from classifiers.modeling.batch_norm_folding import fold_frozen_batch_norm
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.providers import has_provider
from classifiers.modeling.weights import network_of

logger = logging.getLogger(__name__)


def uses_channels_last(
    setting: bool | None, device: Device, model: nn.Module, run: RunRecord | None
) -> bool:
    """Returns whether to use channels-last. A `setting` of None chooses automatically.

    An existing run keeps its format, because the other one sums in a different order and so rounds
    differently. A custom network stays contiguous, because its code may call `view` on an
    activation.
    """
    if setting is not None:
        return setting
    if device.kind == "mps":
        return False
    return run.channels_last if run else has_provider(network_of(model))


def fold_batch_norm(setting: bool | None, model: nn.Module) -> None:
    """Folds frozen BatchNorm layers into their convolutions, if `setting` asks for it.

    With None, they are folded on a CPU unless the network is a custom one.
    """
    if not isinstance(model, ClassificationNet):
        return
    by_default = model.device.type == "cpu" and has_provider(model.model)
    if (by_default if setting is None else setting) and (
        model.freeze_batch_norm or model.freeze_backbone
    ):
        shape = np.broadcast_to(model.input_size or 224, 2).tolist()
        noise = torch.randn(1, model.channels, *shape, generator=torch.Generator().manual_seed(0))
        count = fold_frozen_batch_norm(model.model, noise.to(model.device))
        logger.debug(f"{count} frozen BatchNorm layers are folded into their convolutions")
