"""`ClassificationNet`, the networks inside it, and their weights."""

from classifiers.modeling.build import build_model
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.networks import build_network
from classifiers.modeling.small import SmallResNet, ToyNet

__all__ = ["ClassificationNet", "SmallResNet", "ToyNet", "build_model", "build_network"]
