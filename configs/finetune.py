"""Fine-tunes a pretrained network on a folder of photos: set dataloader.train.dataset.root.

The preprocessing comes with the weights. The batch and the length follow the size of the dataset.
The rates are suggested by the network's family; those after the commas are for random weights.
"""

from .common.data import dataloader
from .common.model import model
from .common.optim import AdamW as optimizer
from .common.optim import cosine as lr_multiplier
from .common.train import train

# That of train.init_checkpoint, if it names one.
model.model.name = "${oc.select:suggested.network,timm/resnet50.a1_in1k}"
model.model.pretrained = True
model.label_smoothing = 0.1
model.freeze_batch_norm = True  # small batches give noisy statistics

dataloader.train.dataset.transform.scale = (0.35, 1.0)
dataloader.train.total_batch_size = None  # 16 to 128

optimizer.lr = "${oc.select:suggested.lr,0.01}"  # of the head
optimizer.weight_decay = "${oc.select:suggested.weight_decay,0.05}"
optimizer.betas = ("${oc.select:suggested.beta1,0.9}", "${oc.select:suggested.beta2,0.999}")
optimizer.params.backbone_lr_factor = "${oc.select:suggested.backbone_lr_factor,0.1}"
optimizer.params.depth_decay = "${oc.select:suggested.depth_decay,0.25}"
optimizer.params.layer_decay = "${oc.select:suggested.layer_decay,1.0}"
optimizer.params.freeze_below = "${oc.select:suggested.freeze_below,0.02}"

train.clip_grad_norm = "${oc.select:suggested.clip_grad_norm,null}"
train.fit_head = None  # if the head is new
train.score_start = None  # if the head is fitted or comes with the weights
train.epochs = None  # 5 to 30
train.output_dir = "output/finetune"
