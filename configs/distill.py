"""Trains a small student network to give the outputs of a larger teacher.

Set model.teacher and dataloader.train.dataset.root. dataloader.train.unlabelled adds a folder of
images without labels, which is where a student gains most.
"""

from .finetune import dataloader, lr_multiplier, model, optimizer, train

model.model.name = "${oc.select:suggested.network,timm/mobilenetv3_large_100.ra_in1k}"
model.teacher = ""
model.temperature = 2.0
model.label_weight = 0.5

dataloader.train.unlabelled = None
dataloader.train.distinct_crops = 5000  # on a CPU, so that the teacher's outputs can be cached
dataloader.train.dataset.transform.scale = "${oc.select:suggested.scale,[0.6,1.0]}"
dataloader.train.dataset.transform.start_size = None

train.output_dir = "output/distill"
