"""BlurPool, which blurs a feature map before a strided convolution so that it does not alias."""

import torch
from torch import nn

_MIN_CHANNELS = 16  # leaves out the first convolution, which sees the image itself


class Blur(nn.Module):
    """Smooths each channel with a 3 x 3 binomial filter, and keeps its size."""

    kernel: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        taps = torch.tensor([0.25, 0.5, 0.25])
        self.register_buffer("kernel", taps.outer(taps).repeat(channels, 1, 1, 1))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return nn.functional.conv2d(features, self.kernel, padding=1, groups=len(self.kernel))


def add_blur_pool(network: nn.Module) -> nn.Module:
    """Puts a `Blur` before each strided convolution of `network` except the first, in place."""
    for name, layer in list(network.named_modules()):
        if not isinstance(layer, nn.Conv2d):
            continue
        if max(layer.stride) > 1 and layer.in_channels >= _MIN_CHANNELS:
            network.set_submodule(name, nn.Sequential(Blur(layer.in_channels), layer))
    return network
