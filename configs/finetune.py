"""Fine-tunes a pretrained network on your images. Set dataloader.train.dataset.root.

The preprocessing comes with the weights. The batch size and the number of epochs depend on the
size of the dataset. A value written as `${oc.select:suggested.NAME,FALLBACK}` is chosen for the
network and the images when the run starts, and FALLBACK is used if there is no suggestion.
"""

from .common.data import dataloader
from .common.model import model
from .common.optim import AdamW as optimizer
from .common.optim import cosine as lr_multiplier
from .common.train import train

# If train.init_checkpoint names a network, that one is used.
model.model.name = "${oc.select:suggested.network,timm/resnet50.a1_in1k}"
model.model.pretrained = True
model.label_smoothing = 0.1
model.freeze_batch_norm = True  # small batches give noisy statistics

# A centre crop, random crops and mirroring are used only if a test shows that they do no harm.
dataloader.squash = "${oc.select:suggested.squash,null}"
dataloader.train.dataset.transform.scale = "${oc.select:suggested.scale,[0.35,1.0]}"
dataloader.train.dataset.transform.flip = "${oc.select:suggested.flip,0.5}"
# Training starts on smaller images, which is faster, if a test shows that they keep the labels.
dataloader.train.dataset.transform.start_size = "${oc.select:suggested.start_size,null}"
dataloader.train.total_batch_size = None  # from 16 to 128, by the size of the dataset

optimizer.lr = "${oc.select:suggested.lr,0.01}"  # the head's learning rate
optimizer.weight_decay = "${oc.select:suggested.weight_decay,0.05}"
optimizer.betas = ("${oc.select:suggested.beta1,0.9}", "${oc.select:suggested.beta2,0.999}")
optimizer.params.backbone_lr_factor = "${oc.select:suggested.backbone_lr_factor,0.1}"
optimizer.params.depth_decay = "${oc.select:suggested.depth_decay,0.25}"
optimizer.params.layer_decay = "${oc.select:suggested.layer_decay,1.0}"
optimizer.params.freeze_below = "${oc.select:suggested.freeze_below,0.02}"

train.clip_grad_norm = "${oc.select:suggested.clip_grad_norm,null}"
train.fit_head = None  # fit the head on frozen features first, if it is new
train.score_start = None  # evaluate before training, if the head is already trained
train.epochs = None  # from 5 to 30, by the size of the dataset
train.output_dir = "output/finetune"
