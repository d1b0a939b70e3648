"""Optimizers and learning rate schedules for the recipes to choose from."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import ConstantParamScheduler, CosineParamScheduler

from classifiers.solver import parameter_groups, with_warmup

SGD = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(),  # the engine passes the model
    lr=0.1,
    momentum=0.9,
    weight_decay=1e-4,
)

AdamW = L(torch.optim.AdamW)(
    params=L(parameter_groups)(
        base_lr="${..lr}", backbone_lr_factor=1.0, weight_decay_norm=0.0, weight_decay_bias=0.0
    ),
    lr=1e-3,
    betas=(0.9, 0.999),
    weight_decay=0.05,
)

constant = L(ConstantParamScheduler)(value=1.0)

cosine = L(with_warmup)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.0),
    warmup_epochs=1,
    warmup_factor=0.01,
    epochs="${train.epochs}",
)
