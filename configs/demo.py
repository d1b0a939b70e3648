"""`make demo`: a small network on the digits that tools/make_digits.py writes."""

from .common.data import dataloader
from .common.model import model
from .common.optim import SGD as optimizer
from .common.optim import cosine as lr_multiplier
from .common.train import train

model.model.name = "smallresnet"

dataloader.train.dataset.root = "${oc.env:DETECTRON2_DATASETS,datasets}/digits"
dataloader.train.dataset.transform.scale = (0.8, 1.0)
dataloader.train.dataset.transform.flip = 0.0
dataloader.train.total_batch_size = 32
dataloader.image_size = 32
dataloader.crop_ratio = 1.0

optimizer.lr = 0.05

train.epochs = 8
train.seed = 0
train.output_dir = "output/demo"
