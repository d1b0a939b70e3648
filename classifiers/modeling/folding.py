"""Frozen BatchNorm as part of the convolution before it, which saves a pass over its output in
each direction, and the memory of that output. Parameters, their names and gradients stay the same.
"""

import contextlib

import torch
from torch import nn

from classifiers.modeling.providers.generic import trial


class _Convolution(nn.Conv2d):
    _norm: tuple[nn.BatchNorm2d]  # in a tuple, so that it does not become a submodule

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        (norm,) = self._norm
        if not _is_folded(self, norm):
            return super().forward(input)
        assert norm.running_var is not None and norm.running_mean is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        offset = -norm.running_mean if self.bias is None else self.bias - norm.running_mean
        weight, bias = self.weight * scale.view(-1, 1, 1, 1), norm.bias + offset * scale
        return nn.functional.conv2d(
            input, weight, bias, self.stride, self.padding, self.dilation, self.groups
        )


class _Norm(nn.BatchNorm2d):
    _convolution: tuple[nn.Conv2d]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input if _is_folded(*self._convolution, self) else super().forward(input)


def _is_folded(convolution: nn.Module, norm: nn.Module) -> bool:
    """Only in training, so that scores are exactly those of the saved weights."""
    return convolution.training and not norm.training


def fold_frozen_batch_norm(network: nn.Module, images: torch.Tensor) -> int:
    """Changes `network` in place, and returns the number of layers folded.

    `images` show which layers follow each other, and that the result stays the same. It does not
    if something else also takes a convolution's output, and then nothing is folded.
    """
    makers: dict[int, tuple[nn.Module, torch.Tensor]] = {}
    pairs: list[tuple[nn.Module, nn.Module]] = []
    calls: list[nn.Module] = []

    def note(layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        calls.append(layer)
        if isinstance(layer, nn.Conv2d):
            makers[id(output)] = layer, output  # kept, so that no other tensor takes its id
        elif id(inputs[0]) in makers:
            pairs.append((makers[id(inputs[0])][0], layer))

    with contextlib.ExitStack() as stack, trial(network, training=False):
        for layer in filter(_can_fold, network.modules()):
            stack.enter_context(layer.register_forward_hook(note))
        expected = network(images)
    pairs = [pair for pair in pairs if all(calls.count(layer) == 1 for layer in pair)]
    if not pairs or not torch.is_tensor(expected):
        return 0

    for convolution, norm in pairs:
        convolution.__class__, norm.__class__ = _Convolution, _Norm
        vars(convolution)["_norm"], vars(norm)["_convolution"] = (norm,), (convolution,)
    with trial(network, training=False):
        for convolution, _ in pairs:
            convolution.training = True
        if (network(images) - expected).abs().max() <= 1e-3 * expected.abs().max():
            return len(pairs)
    for convolution, norm in pairs:
        convolution.__class__, norm.__class__ = nn.Conv2d, nn.BatchNorm2d
    return 0


def _can_fold(layer: nn.Module) -> bool:
    if type(layer) is nn.BatchNorm2d:
        return layer.affine and layer.track_running_stats
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
