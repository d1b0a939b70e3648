"""FFCV's 32-epoch ResNet-50, for which FFCV reports 76.6% after 29 minutes on eight A100s.

We have not trained it to the end. docs/configs.md lists where it differs from FFCV's trainer.
"""

from detectron2.config import LazyCall as L
from fvcore.common.param_scheduler import LinearParamScheduler

from classifiers.solver import with_warmup

from .imagenet_r50 import dataloader, model, optimizer, train

model.model.zero_init_residual = False
model.model.options = dict(blur_pool=True)
model.label_smoothing = 0.1

dataloader.train.total_batch_size = 4096
dataloader.train.dataset.transform.start_size = 160
dataloader.train.dataset.transform.start_size_until = 25 / 32
dataloader.train_image_size = 192
dataloader.image_size = 256

optimizer.lr = 1.7
optimizer.params.weight_decay_norm = 0.0

lr_multiplier = L(with_warmup)(
    scheduler=L(LinearParamScheduler)(start_value=1.0, end_value=0.0),
    warmup_epochs=2,
    warmup_factor=1e-4,
    epochs="${train.epochs}",
)

train.epochs = 32
train.output_dir = "output/imagenet_r50_fast"
