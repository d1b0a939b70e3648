"""Fine-tunes a pretrained network on a folder of photos: set dataloader.train.dataset.root.

The preprocessing comes with the weights. The batch and the length follow the size of the dataset.
"""

from .common.data import dataloader
from .common.model import model
from .common.optim import AdamW as optimizer
from .common.optim import cosine as lr_multiplier
from .common.train import train

model.model.name = "timm/resnet50.a1_in1k"
model.model.pretrained = True
model.label_smoothing = 0.1
model.freeze_batch_norm = True  # small batches give noisy statistics

dataloader.train.dataset.transform.scale = (0.35, 1.0)
dataloader.train.total_batch_size = None  # 16 to 128

optimizer.lr = 1e-2  # of the new head
optimizer.params.backbone_lr_factor = 0.1
optimizer.params.depth_decay = 0.25
optimizer.params.freeze_below = 0.02  # the first quarter, whose rate would be next to nothing

train.epochs = None  # 5 to 30
train.output_dir = "output/finetune"
