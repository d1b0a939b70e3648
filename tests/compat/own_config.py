"""A user's config, with a network that has no name."""

from detectron2.config import LazyCall as L
from torch import nn

from classifiers import get_config

recipe = get_config("demo")
model, dataloader, train = recipe.model, recipe.dataloader, recipe.train
optimizer, lr_multiplier = recipe.optimizer, recipe.lr_multiplier


def network(num_classes):
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(4)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, num_classes))


model.model = L(network)(num_classes=None)
