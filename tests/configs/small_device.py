"""tiny.py on a device that holds only so many images."""

import os

import torch
from detectron2.config import LazyCall as L
from detectron2.utils import comm

from tests.parts import tiny_net

from .tiny import dataloader, lr_multiplier, model, optimizer, train


def _check(images, most):
    if images > most and comm.get_rank() == comm.get_world_size() - 1:
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free.")


def _hold(layer, inputs, output):
    """Training fails halfway through the backward pass, with DDP under way."""
    images = len(output) * inputs[0].shape[-1] / 16
    if output.requires_grad:
        output.register_hook(lambda _: _check(images, int(os.environ.get("HOLDS_TRAINING", 99))))
    elif (inputs[0] != inputs[0][..., :1]).any():  # not a blank trial
        _check(images, int(os.environ.get("HOLDS_EVALUATION", 99)))


def limited_net(num_classes):
    net = tiny_net(num_classes)
    net[0].register_forward_hook(_hold)
    return net


model.model = L(limited_net)(num_classes=None)
train.max_iter = 8
