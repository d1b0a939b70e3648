"""Fits a linear head on the features of a frozen network. Set dataloader.train.dataset.root.

Each image passes through the network once. Later runs read its features from a cache.
"""

from .finetune import dataloader, lr_multiplier, model, optimizer, train

model.model.name = "${oc.select:suggested.network,hf/facebook/dinov2-small}"
model.freeze_backbone = True

dataloader.test.batch_size = 16

train.fit_head = True
train.epochs = 0
train.output_dir = "output/fewshot"
