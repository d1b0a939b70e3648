"""Computes which parts of an image raise a class's logit, for any network.

A forward pass finds the last feature map that the logit depends on. The contribution of each cell
(spatial position) is its gradient times its difference from the average cell. To first order, that
is what the logit would lose if the cell were replaced by the average. This equals HiResCAM on
centred features, and CAM if the head only averages.
"""

import graphlib
import math
from collections import defaultdict
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.feature_maps import FeatureMap, Layouts, feature_maps, layer_outputs
from classifiers.modeling.providers.generic import trial
from classifiers.utils.errors import require

_FEW_CELLS = 9  # a map with fewer cells is too coarse, so an earlier one is preferred
# The standard deviation of the Gaussian blur, relative to the grid's side. It hardly changes a 7 x
# 7 grid.
_BLUR = 1 / 20


class _CopyInferenceTensors(TorchFunctionMode):
    """Passes ordinary copies of inference-mode tensors to every operation.

    Autograd refuses tensors that were created in inference mode, such as the weights of a model
    that was built in that mode, or values that a network cached while running in it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._ordinary(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._ordinary, args), **named)

    def _ordinary(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._ordinary, value))
        return value.detach().clone() if torch.is_tensor(value) and value.is_inference() else value


def attribute(
    model: ClassificationNet,
    image: torch.Tensor,
    target: int | None = None,
    num_classes: int | None = None,
    layouts: Layouts | None = None,
) -> torch.Tensor:
    """Returns a grid over the image, with how far each cell's contribution exceeds the median.

    The model is not changed.

    Args:
        image: a 3 x H x W uint8 tensor.
        target: the index of the class to explain. By default, it is the most probable class.
        num_classes: the number of classes, if the network has more outputs than that.
        layouts: see `feature_maps`.

    Raises:
        UserError: if `target` is out of range, or the network has no feature map.
    """
    with (
        torch.inference_mode(False),
        trial(model, training=False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),  # compiled code hides its layers
        _CopyInferenceTensors(),
    ):
        # Gradients start at the pixels, since the weights may be frozen.
        pixels = model.normalize(image[None].to(model.device)).clone().requires_grad_().clone()
        start = pixels.grad_fn
        logits, outputs = layer_outputs(model, pixels)
        require(
            target is None or 0 <= target < len(logits),
            f"target must be the number of a class, from 0 to {len(logits) - 1}, not {target}.",
        )
        logit = logits[:num_classes].max() if target is None else logits[target]
        maps = feature_maps(model, image, outputs, layouts)[::-1] if logit.requires_grad else []
        require(
            maps,
            "The network gives no heatmap: none of its layers puts out a feature map or a grid of "
            "patch tokens whose cells follow the parts of the image. It needs a convolution or a "
            "patch embedding that runs outside torch.no_grad() and TorchScript.",
        )
        bottlenecks = _bottlenecks(start, logit.grad_fn)
        maps.sort(
            key=lambda m: (m.output.grad_fn not in bottlenecks, math.prod(m.grid) < _FEW_CELLS)
        )
        chosen = _choose(maps, logit)
        cells = chosen.cells(chosen.output.detach())
        contributions = (chosen.cells(chosen.gradient(logit)) * (cells - cells.mean(0))).sum(1)
    contributions = contributions.cpu().nan_to_num(0, 0, 0).view(chosen.grid)
    return _smoothed(contributions - contributions.median()).relu()


def _smoothed(contributions: torch.Tensor) -> torch.Tensor:
    """Blurs the grid, which cancels the noise between a transformer's neighbouring patches."""
    sigma = _BLUR * math.sqrt(contributions.numel())
    positions = (torch.arange(side) / sigma for side in contributions.shape)
    down, across = ((-((at[:, None] - at) ** 2) / 2).softmax(1) for at in positions)
    return down @ contributions @ across.T


def _choose(maps: list[FeatureMap], logit: torch.Tensor) -> FeatureMap:
    """Returns the first of `maps` whose cells differ from each other and affect the logit.

    If the head reads a class token, the cells must affect the logit through that token. The cells
    that leave the last block do not, so in that case the result is the input of that block.
    """
    through, reaching = logit, []
    for candidate in maps:
        gradient, cells = candidate.gradient(through), candidate.cells(candidate.output)
        if reaches := candidate.cells(gradient).any():
            reaching.append(candidate)
        if through is logit and candidate.extra_tokens(gradient).any():
            through = candidate.extra_tokens(candidate.output * gradient).sum()
        elif reaches and (cells != cells[0]).any():
            return candidate
    return (reaching or maps)[0]


def _bottlenecks(start: Any, end: Any) -> set[Any]:
    """Returns the nodes of the autograd graph that lie on every path from `start` to `end`.

    A layer inside a residual or Inception branch carries only part of the evidence.
    """
    inputs: dict[Any, list[Any]] = {}
    used_outputs: dict[Any, set[int]] = defaultdict(
        set
    )  # a split has several outputs, each a branch
    waiting = [end]
    while waiting:
        if (node := waiting.pop()) not in inputs:
            inputs[node] = [before for before, _ in node.next_functions if before is not None]
            waiting += inputs[node]
            for before, output in node.next_functions:
                used_outputs[before].add(output)
    position: dict[Any, int] = {}  # in topological order, for the nodes that depend on `start`
    for node in graphlib.TopologicalSorter(inputs).static_order():
        if node is start or any(before in position for before in inputs[node]):
            position[node] = len(position)
    bottlenecks, earliest = set(), len(position)
    for node in reversed(position):
        # no path bypasses this node
        if position[node] <= earliest and len(used_outputs[node]) <= 1:
            bottlenecks.add(node)
        earliest = min(
            [earliest, *(position[before] for before in inputs[node] if before in position)]
        )
    return bottlenecks
