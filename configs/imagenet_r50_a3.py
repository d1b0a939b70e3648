"""A3 of "ResNet strikes back" (arXiv 2110.00476), for which the paper reports 78.1%.

We have not trained it to the end. docs/configs.md lists where it differs from timm's trainer.
"""

from detectron2.config import LazyCall as L
from timm.loss import BinaryCrossEntropy
from timm.optim import Lamb

from classifiers.solver import cosine_by_epoch, parameter_groups

from .imagenet_r50 import dataloader, model, train

model.mixup = 0.1
model.cutmix = 1.0
model.loss = L(BinaryCrossEntropy)(smoothing=0.0, target_threshold=0.2)
model.mix_targets = True

dataloader.train.total_batch_size = 2048
dataloader.train.dataset.transform.augment = "timm"
dataloader.train.dataset.transform.magnitude = 6
dataloader.train_image_size = 160
dataloader.crop_ratio = 0.95
dataloader.interpolation = "bicubic"

optimizer = L(Lamb)(
    params=L(parameter_groups)(base_lr="${..lr}", weight_decay_norm=0.0, weight_decay_bias=0.0),
    lr=8e-3,
    weight_decay=0.02,
)

lr_multiplier = L(cosine_by_epoch)(
    epochs="${train.epochs}",
    warmup_epochs=5,
    warmup_factor=1e-4 / 8e-3,
    end_factor=1e-6 / 8e-3,
)

train.output_dir = "output/imagenet_r50_a3"
