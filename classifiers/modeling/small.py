"""The two small built-in networks, `ToyNet` and `SmallResNet`."""

from itertools import pairwise

import torch
from torch import nn

from classifiers.utils.errors import require


class ToyNet(nn.Module):
    """Four convolutions and four linear layers, so cheap that data loading limits its speed.

    Args:
        num_classes: the number of outputs.
    """

    def __init__(self, num_classes: int = 1000) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, size in ((3, 6, 5), (6, 16, 5), (16, 64, 3), (64, 256, 3)):
            layers += [nn.Conv2d(inputs, outputs, size), nn.ReLU(), nn.MaxPool2d(2)]
        self.features = nn.Sequential(*layers)
        self.pool = nn.AdaptiveAvgPool2d(11)  # the feature map's size for a 224 x 224 image
        layers = []
        for inputs, outputs in pairwise((256 * 11 * 11, 2048, 512, 128, num_classes)):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.classifier = nn.Sequential(*layers[:-1])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if (side := min(images.shape[-2:])) < 52:  # smaller images would leave an empty feature map
            images = nn.functional.interpolate(images, scale_factor=52.5 / side, mode="bilinear")
        features = self.features(images)
        if features.shape[-2:] != (11, 11):
            features = self.pool(features)
        return self.classifier(features.flatten(1))


class _Residual(nn.Sequential):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    # Pooling first leaves a quarter of the work for the normalisation.
    pooling = [nn.MaxPool2d(2)] if pool else []
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(outputs), nn.GELU())


class SmallResNet(nn.Module):
    """A residual network for images of about 32 pixels, small enough to train on a CPU.

    Args:
        num_classes: the number of outputs.
        width: the number of channels of the first convolution.

    Raises:
        UserError: if `width` is not positive.
    """

    def __init__(self, num_classes: int = 1000, width: int = 32) -> None:
        super().__init__()
        require(width > 0, f"width must be positive, not {width}.")
        self.features = nn.Sequential(
            _convolution(3, width, pool=True),
            _convolution(width, 2 * width, pool=True),
            _Residual(_convolution(2 * width, 2 * width)),
            _convolution(2 * width, 4 * width, pool=True),
            _Residual(_convolution(4 * width, 4 * width)),
        )
        self.classifier = nn.Linear(4 * width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Most of a photograph's variance is brightness. Amplifying edges and colours makes a short
        # run learn faster.
        blurred = nn.functional.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
        images = 3 * (images - blurred) + 1.5 * blurred - blurred.mean(1, keepdim=True)
        return self.classifier(self.features(images).amax((2, 3)) / 4)
