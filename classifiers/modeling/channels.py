"""Finds out whether a network takes one channel, and converts colour images for it."""

import contextlib

import torch
from torch import nn

from classifiers.modeling.providers import has_provider
from classifiers.modeling.providers.generic import trial
from classifiers.utils.sizes import GivenSize, shape_of

_LUMA = (0.299, 0.587, 0.114)  # as in Pillow's `convert("L")`


def grey_weights(std: list[float]) -> torch.Tensor:
    """Returns the 3 x 1 x 1 weights that sum the normalised channels into normalised grey.

    The sum is the image's luma, normalised by the luma of the mean and the luma of `std`.
    """
    weights = torch.tensor(_LUMA) * torch.tensor(std)
    return (weights / weights.sum()).view(3, 1, 1)


def declared_channels(network: nn.Module) -> int | None:
    """Returns the input channels of the first convolution, or None if there is none."""
    return next((m.in_channels for m in network.modules() if isinstance(m, nn.Conv2d)), None)


def takes_one_channel(network: nn.Module, image_size: GivenSize | None) -> bool:
    """Whether the network needs grey images.

    A custom network is tried out, because it may convert RGB itself or have no convolution.
    """
    declared = declared_channels(network)
    if declared and has_provider(network):
        return declared == 1
    narrow = [m for m in network.modules() if isinstance(m, nn.Conv2d) and m.in_channels == 1]
    if any(map(nn.parameter.is_lazy, network.parameters())):  # a trial would initialise it
        return declared == 1
    if declared and not narrow:
        return False
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        for layer in narrow:
            stack.enter_context(
                layer.register_forward_pre_hook(lambda _, x: received.append(x[0].shape[1]))
            )
        if _runs(network, 3, image_size):
            return False
    return received[-1:] == [3] or _runs(network, 1, image_size)


def _runs(network: nn.Module, channels: int, image_size: GivenSize | None) -> bool:
    try:
        images = torch.zeros(2, channels, *shape_of(image_size or 224))
        with trial(network, training=False):
            output = network(images.to(next(network.parameters(), images)))
    except Exception:  # a custom network can fail in any way
        return False
    # `images.view(-1, 784)` does not fail on three channels, but gives three rows for each image.
    return not torch.is_tensor(output) or output.shape[:1] == (2,)
