"""Gradient checkpointing, which saves memory by recomputing activations in the backward pass."""

from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from classifiers.modeling.providers import provider_parts
from classifiers.modeling.weights import network_of
from classifiers.utils.errors import require

_TRACKER = ModuleTracker()


def checkpoint_gradients(model: nn.Module) -> None:
    """Turns on gradient checkpointing in place. Names, gradients and statistics do not change."""
    supported = [provider.checkpoint_gradients(part) for _, part, provider in provider_parts(model)]
    require(
        any(supported),
        f"{type(network_of(model)).__name__} has no gradient checkpointing, which most of timm's "
        "and torchvision's networks have. Set train.gradient_checkpointing=false, and save memory "
        "with train.accumulate.",
    )
    for layer in model.modules():
        if getattr(layer, "track_running_stats", False):
            layer.register_forward_pre_hook(_set_statistics_aside)
            layer.register_forward_hook(_put_statistics_back, always_call=True)


def _set_statistics_aside(layer: nn.Module, _: Any) -> None:
    """Gives a recomputed BatchNorm copies of its statistics, so that no batch counts twice."""
    if layer.training and not torch.compiler.is_compiling() and _TRACKER.is_bw:
        vars(layer)["_statistics"] = statistics = dict(layer.named_buffers(recurse=False))
        for name, buffer in statistics.items():
            setattr(layer, name, buffer.clone())


def _put_statistics_back(layer: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for name, buffer in vars(layer).pop("_statistics", {}).items():
            setattr(layer, name, buffer)
