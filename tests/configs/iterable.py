"""Batches from somewhere else, with int32 labels in a column."""

import torch
from detectron2.config import LazyCall as L

from .tiny import dataloader, lr_multiplier, model, optimizer, train


def batches(count, kind):
    made = [(torch.rand(4, 3, 16, 16), torch.ones(4, 1, dtype=torch.int32))] * count
    return made if kind == "list" else iter(made)


dataloader.test.dataset.root = "${train.data}"
dataloader.train = L(batches)(count=5, kind="list")
lr_multiplier.warmup_epochs = 0
train.data = ""
