"""ResNet-50 on ImageNet with the classic recipe: 100 epochs of SGD with a step schedule."""

from detectron2.config import LazyCall as L
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import MultiStepParamScheduler

from .common.data import dataloader
from .common.model import model
from .common.optim import SGD as optimizer
from .common.train import train

model.model.name = "resnet50"
model.model.zero_init_residual = True

dataloader.train.dataset.root = "${oc.env:DETECTRON2_DATASETS,datasets}/imagenet"
dataloader.train.total_batch_size = 256
dataloader.image_size = 224

optimizer.lr = 0.1
optimizer.weight_decay = 1e-4

lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(
        values=[1.0, 0.1, 0.01, 0.001], milestones=[30, 60, 90, 100]
    ),
    warmup_length=0.01,
    warmup_factor=0.1,
)

train.epochs = 100
train.output_dir = "output/imagenet_r50"
