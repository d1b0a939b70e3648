"""Trains a small network on CIFAR-10 from scratch, in minutes on two cores."""

from detectron2.config import LazyCall as L
from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import LinearParamScheduler

from classifiers.solver import Muon

from .common.data import dataloader
from .common.model import model
from .common.train import train

model.model.name = "whitenednet"
model.label_smoothing = 0.2

dataloader.train.dataset.root = "${oc.env:DETECTRON2_DATASETS,datasets}/cifar10"
dataloader.train.dataset.transform.scale = None
dataloader.train.dataset.transform.shift = 2
dataloader.train.total_batch_size = 128
dataloader.image_size = 32
dataloader.crop_ratio = 1.0

optimizer = L(Muon)(
    # The engine passes the model. BatchNorm's biases learn faster with a much higher rate.
    params=L(get_default_optimizer_params)(
        base_lr="${..lr}", bias_lr_factor=20, weight_decay_bias=5e-5
    ),
    lr=0.1,
    momentum=0.85,
    weight_decay=5e-4,
)

lr_multiplier = L(LinearParamScheduler)(start_value=1.0, end_value=0.0)

train.epochs = 20
train.amp.dtype = "bfloat16"  # where the hardware has it
train.channels_last = True
train.log_period = 100
train.output_dir = "output/cifar10"
