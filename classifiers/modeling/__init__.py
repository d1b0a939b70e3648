"""Builds networks, loads their weights and wraps them in `ClassificationNet`."""

from classifiers.modeling.build import build_model
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.networks import build_network
from classifiers.modeling.small import SmallResNet, ToyNet

__all__ = ["ClassificationNet", "SmallResNet", "ToyNet", "build_model", "build_network"]
