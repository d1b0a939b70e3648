"""ToyNet on any folder of classes: the example for the loader's pipelines.

dataloader.pipeline=gpu moves decoding, cropping, resizing and mirroring to the device.
"""

from .common.data import dataloader
from .common.model import model
from .common.optim import SGD as optimizer
from .common.optim import constant as lr_multiplier
from .common.train import train

model.model.name = "toynet"

dataloader.pipeline = "cpu"
dataloader.image_size = 224
dataloader.train.total_batch_size = 64
dataloader.train.dataset.transform.scale = (0.1, 1.0)
dataloader.train.dataset.transform.ratio = (0.8, 1.25)
dataloader.train.dataset.transform.attempts = 100
dataloader.train.dataset.transform.flip = 0.5

optimizer.lr = 0.0005
optimizer.momentum = 0.9
optimizer.weight_decay = 0.0

train.epochs = 10
train.log_period = 10
train.output_dir = "output/folder_toynet"
