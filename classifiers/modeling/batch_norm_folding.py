"""Folds each frozen BatchNorm layer into the convolution before it, to speed up training.

This saves one pass over the convolution's output in both the forward and the backward direction,
and the memory of that output. The parameters, their names and their gradients stay the same.
"""

import contextlib

import torch
from torch import nn

from classifiers.modeling.providers.generic import trial


class _FoldedConv2d(nn.Conv2d):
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


class _FoldedBatchNorm2d(nn.BatchNorm2d):
    _convolution: tuple[nn.Conv2d]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input if _is_folded(*self._convolution, self) else super().forward(input)


def _is_folded(convolution: nn.Module, norm: nn.Module) -> bool:
    """Folding applies only in training, so evaluation gives exactly the saved model's scores."""
    return convolution.training and not norm.training


def fold_frozen_batch_norm(network: nn.Module, images: torch.Tensor) -> int:
    """Folds the layers of `network` in place, and returns how many were folded.

    A forward pass on `images` finds which layers follow each other, and a second one checks that
    the output is unchanged. It changes if another layer also uses a convolution's output, and in
    that case nothing is folded.
    """
    producers: dict[int, tuple[nn.Module, torch.Tensor]] = {}
    pairs: list[tuple[nn.Module, nn.Module]] = []
    calls: list[nn.Module] = []

    def record_call(layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        calls.append(layer)
        if isinstance(layer, nn.Conv2d):
            # Keeping the tensor alive stops another one from reusing its id.
            producers[id(output)] = layer, output
        elif id(inputs[0]) in producers:
            pairs.append((producers[id(inputs[0])][0], layer))

    with contextlib.ExitStack() as stack, trial(network, training=False):
        for layer in filter(_can_fold, network.modules()):
            stack.enter_context(layer.register_forward_hook(record_call))
        expected = network(images)
    pairs = [pair for pair in pairs if all(calls.count(layer) == 1 for layer in pair)]
    if not pairs or not torch.is_tensor(expected):
        return 0

    for convolution, norm in pairs:
        convolution.__class__, norm.__class__ = _FoldedConv2d, _FoldedBatchNorm2d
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
