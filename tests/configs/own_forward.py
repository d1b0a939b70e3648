"""`Module.compile` skips a network whose every `forward` is PyTorch's own, such as `tiny_net`."""

from detectron2.config import LazyCall as L
from torch import nn

from tests.parts import tiny_net

from .tiny import dataloader, lr_multiplier, model, optimizer, train


class OwnForward(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = tiny_net(num_classes, dropout=0)

    def forward(self, images):
        return self.layers(images)


model.model = L(OwnForward)(num_classes=None)
