"""Gradient checkpointing: the backward pass computes activations again, to save their memory."""

from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from classifiers.errors import require
from classifiers.modeling.providers import known_parts
from classifiers.modeling.weights import network_of

_PASS = ModuleTracker()


def checkpoint_gradients(model: nn.Module) -> None:
    """Changes `model` in place. Its weights' names, gradients and statistics stay the same."""
    offered = [provider.checkpoint_gradients(part) for _, part, provider in known_parts(model)]
    require(
        any(offered),
        f"{type(network_of(model)).__name__} has no gradient checkpointing, which most of timm's "
        "and torchvision's networks have. Set train.gradient_checkpointing=false, and save memory "
        "with train.accumulate.",
    )
    for layer in model.modules():
        if getattr(layer, "track_running_stats", False):
            layer.register_forward_pre_hook(_set_statistics_aside)
            layer.register_forward_hook(_put_statistics_back, always_call=True)


def _set_statistics_aside(layer: nn.Module, _: Any) -> None:
    """A BatchNorm that runs again would count its batch twice, so it gets copies to update."""
    if layer.training and not torch.compiler.is_compiling() and _PASS.is_bw:
        vars(layer)["_statistics"] = kept = dict(layer.named_buffers(recurse=False))
        for name, buffer in kept.items():
            setattr(layer, name, buffer.clone())


def _put_statistics_back(layer: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for name, buffer in vars(layer).pop("_statistics", {}).items():
            setattr(layer, name, buffer)
