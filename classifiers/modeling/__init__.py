"""`ClassificationNet`, the networks inside it, and their weights."""

from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.networks import build_network
from classifiers.modeling.small import SmallResNet, ToyNet

__all__ = ["ClassificationNet", "SmallResNet", "ToyNet", "build_network"]
