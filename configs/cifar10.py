"""Trains a small network on CIFAR-10 from scratch, in minutes on two cores."""

from detectron2.config import LazyCall as L
from fvcore.common.param_scheduler import LinearParamScheduler

from .common.data import dataloader
from .common.model import model
from .common.optim import SGD as optimizer
from .common.optim import cosine as lr_multiplier
from .common.train import train

model.model.name = "smallresnet"
model.label_smoothing = 0.2

dataloader.train.dataset.root = "${oc.env:DETECTRON2_DATASETS,datasets}/cifar10"
dataloader.train.dataset.transform.scale = None
dataloader.train.dataset.transform.shift = 3
dataloader.train.total_batch_size = 64
dataloader.image_size = 32
dataloader.crop_ratio = 1.0

optimizer.lr = 0.1
optimizer.nesterov = True
optimizer.weight_decay = 3e-3
optimizer.params.weight_decay_norm = 0.0

lr_multiplier.scheduler = L(LinearParamScheduler)(start_value=1.0, end_value=0.0)
lr_multiplier.warmup_epochs = 2

train.epochs = 28
train.channels_last = True
train.log_period = 100
train.output_dir = "output/cifar10"
