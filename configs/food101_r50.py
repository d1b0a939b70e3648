"""Fine-tunes torchvision's ResNet-50 on Food-101, with plain SGD at a constant rate."""

from .common.data import dataloader
from .common.model import model
from .common.optim import SGD as optimizer
from .common.optim import constant as lr_multiplier
from .common.train import train

model.model.name = "resnet50"
model.model.pretrained = "IMAGENET1K_V2"

dataloader.train.dataset.root = "${oc.env:DETECTRON2_DATASETS,datasets}/food-101"
dataloader.train.dataset.download = False
dataloader.test.dataset.download = "${...train.dataset.download}"
dataloader.train.total_batch_size = 128
dataloader.test.batch_size = 32
dataloader.image_size = 224

optimizer.lr = 0.001
optimizer.momentum = 0.9
optimizer.weight_decay = 0.0

train.epochs = 30
train.amp.dtype = "bfloat16"  # if the device supports it
train.ipex = None  # use IPEX on an XPU, if it is installed
train.checkpointer.max_to_keep = None
train.output_dir = "output/food101_r50"
