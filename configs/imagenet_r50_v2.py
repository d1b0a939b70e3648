"""The recipe of torchvision's IMAGENET1K_V2 ResNet-50, for which torchvision reports 80.86%."""

from .common.optim import cosine as lr_multiplier
from .imagenet_r50 import dataloader, model, optimizer, train

model.model.zero_init_residual = False
model.label_smoothing = 0.1
model.mixup = 0.2
model.cutmix = 1.0
model.erasing = 0.1

dataloader.train.total_batch_size = 1024
dataloader.train.repeats = 4
dataloader.train.dataset.transform.augment = "trivial"
dataloader.train_image_size = 176
dataloader.crop_ratio = 224 / 232

optimizer.lr = 0.5
optimizer.weight_decay = 2e-5
optimizer.params.weight_decay_norm = 0.0

lr_multiplier.warmup_epochs = 5
lr_multiplier.warmup_factor = 0.01

train.epochs = 600
train.ema.enabled = True
train.ema.period = 32
train.ema.decay = 0.99891  # torchvision's 0.99998, adjusted: 1 - 0.00002 * 1024 * 32 / 600
train.output_dir = "output/imagenet_r50_v2"
