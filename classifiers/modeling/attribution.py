"""Which parts of an image raise a class's logit, in any network.

A forward pass shows the last feature map that the logit depends on. A cell's share is its gradient
times its difference from the average cell: to first order, what the logit would lose if the cell
were an average one. That is HiResCAM on centred features, and CAM for a head that only averages.
"""

import contextlib
import graphlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from classifiers.errors import require
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.providers.generic import trial

Grid = tuple[int, int]  # rows and columns
_MOST_EXTRA_TOKENS = 16  # class, register and distillation tokens
_FEW_CELLS = 9  # a map with fewer says little, so an earlier one goes before it
_BLUR = 1 / 20  # a Gaussian's deviation, as a share of the side. It hardly changes 7 x 7 cells


class _FeatureMap(NamedTuple):
    """A layer's output for one image: any `extra` tokens, then the cells of `grid` row by row."""

    output: torch.Tensor
    channel_dim: int
    grid: Grid
    extra: int = 0

    def tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Tokens x channels, from a tensor of the output's shape."""
        return values.movedim(self.channel_dim, -1).flatten(0, -2)

    def cells(self, values: torch.Tensor) -> torch.Tensor:
        return self.tokens(values)[self.extra :].float()

    def gradient(self, of: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(of, self.output, retain_graph=True, materialize_grads=True)[0]


def attribute(
    model: ClassificationNet,
    image: torch.Tensor,
    target: int | None = None,
    num_classes: int | None = None,
) -> torch.Tensor:
    """How far each cell's share is above the median, on a grid over the 3 x H x W uint8 `image`.

    It leaves the model as it was.

    Args:
        target: the number of a class. By default, the likeliest.
        num_classes: if the network has further outputs, which stand for nothing.
    """
    with (
        torch.inference_mode(False),
        trial(model, training=False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),  # compiled code hides its layers
    ):
        # Gradients start at the pixels, since the weights may be frozen.
        pixels = model.normalize(image[None].to(model.device)).clone().requires_grad_().clone()
        start, size = pixels.grad_fn, (image.shape[1], image.shape[2])
        logits, outputs = _watch(model, pixels)
        require(
            target is None or 0 <= target < len(logits),
            f"target must be the number of a class, from 0 to {len(logits) - 1}, not {target}.",
        )
        logit = logits[:num_classes].max() if target is None else logits[target]
        maps = list(_feature_maps(outputs, size))[::-1] if logit.requires_grad else []
        require(
            maps,
            "The network gives no heatmap: none of its layers puts out a feature map or a grid of "
            "patch tokens. It needs a convolution or a patch embedding that runs outside "
            "torch.no_grad() and TorchScript.",
        )
        whole = _bottlenecks(start, logit.grad_fn)
        maps.sort(key=lambda m: (m.output.grad_fn not in whole, math.prod(m.grid) < _FEW_CELLS))
        chosen = _choose(maps, logit)
        cells = chosen.cells(chosen.output.detach())
        shares = (chosen.cells(chosen.gradient(logit)) * (cells - cells.mean(0))).sum(1)
    shares = shares.cpu().nan_to_num(0, 0, 0).view(chosen.grid)
    return _smoothed(shares - shares.median()).relu()


def _smoothed(shares: torch.Tensor) -> torch.Tensor:
    """A transformer's neighbouring patches have noisy shares of either sign, which this cancels."""
    spread = _BLUR * math.sqrt(shares.numel())
    places = (torch.arange(side) / spread for side in shares.shape)
    down, across = ((-((at[:, None] - at) ** 2) / 2).softmax(1) for at in places)
    return down @ shares @ across.T


def _choose(maps: list[_FeatureMap], logit: torch.Tensor) -> _FeatureMap:
    """The first of `maps` whose cells differ from each other and reach the logit.

    If the head reads a class token, they should reach it through that token. The cells that leave
    the last block no longer do, so this gives that block's input.
    """
    through, reaching = logit, []
    for candidate in maps:
        gradient, cells = candidate.gradient(through), candidate.cells(candidate.output)
        if reaches := candidate.cells(gradient).any():
            reaching.append(candidate)
        if through is logit and candidate.tokens(gradient)[: candidate.extra].any():
            through = candidate.tokens(candidate.output * gradient)[: candidate.extra].sum()
        elif reaches and (cells != cells[0]).any():
            return candidate
    return (reaching or maps)[0]


def _watch(model: ClassificationNet, pixels: torch.Tensor) -> tuple[torch.Tensor, list[Any]]:
    """The logits, and what the network's layers put out on the way, in order."""
    outputs: dict[int, torch.Tensor] = {}

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        if torch.is_tensor(output) and output.requires_grad:
            outputs[id(output)] = output

    with contextlib.ExitStack() as stack:
        for layer in model.model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(layer.register_forward_hook(note))
        return model.logits(pixels)[0], list(outputs.values())


def _feature_maps(outputs: list[torch.Tensor], size: Grid) -> Iterator[_FeatureMap]:
    """Those of `outputs` that have a cell for each part of an image of `size`."""
    grids: dict[Grid, None] = {}
    for output in outputs:
        found = None
        if output.dim() == 4 and len(output) == 1:
            found = _as_planes(output, size)
            grids[found.grid] = None
        elif output.dim() == 3 and 1 in output.shape[:2]:
            found = _as_tokens(output, list(grids), size)
        if found and math.prod(found.grid) > 1:
            yield found


def _as_planes(output: torch.Tensor, size: Grid) -> _FeatureMap:
    """The channels are first or last: whichever leaves a grid more like the image in shape."""
    _, first, second, third = output.shape
    layouts = _FeatureMap(output, 1, (second, third)), _FeatureMap(output, 3, (first, second))
    return min(layouts, key=lambda m: abs(math.log(m.grid[0] / m.grid[1] * size[1] / size[0])))


def _as_tokens(output: torch.Tensor, earlier: list[Grid], size: Grid) -> _FeatureMap | None:
    """Tokens have lost their grid. It is an earlier map's, such as the patch embedding's, perhaps
    halved some times. With no earlier map, it is that of square patches of any side."""
    count = output.shape[0] * output.shape[1]
    if earlier:
        grids = [
            (rounded(rows / 2**times), rounded(columns / 2**times))
            for rows, columns in earlier
            for times in range(6)
            for rounded in (math.ceil, math.floor)
        ]
    else:
        sides = range(1, min(size) + 1)
        grids = [(size[0] // s, size[1] // s) for s in sides if size[0] % s == size[1] % s == 0]
    for grid in grids:
        if 0 <= (extra := count - math.prod(grid)) <= min(_MOST_EXTRA_TOKENS, count - extra):
            return _FeatureMap(output, 2, grid, extra)
    return None


def _bottlenecks(start: Any, end: Any) -> set[Any]:
    """The nodes of the autograd graph that all paths from `start` to `end` go through.

    A layer in a branch, such as a residual or an Inception one, holds only part of the evidence.
    """
    inputs: dict[Any, list[Any]] = {}
    used: dict[Any, set[int]] = defaultdict(set)  # a split has several outputs, each a branch
    waiting = [end]
    while waiting:
        if (node := waiting.pop()) not in inputs:
            inputs[node] = [before for before, _ in node.next_functions if before is not None]
            waiting += inputs[node]
            for before, output in node.next_functions:
                used[before].add(output)
    place: dict[Any, int] = {}  # of the nodes that depend on `start`
    for node in graphlib.TopologicalSorter(inputs).static_order():
        if node is start or any(before in place for before in inputs[node]):
            place[node] = len(place)
    found, earliest = set(), len(place)
    for node in reversed(place):
        if place[node] <= earliest and len(used[node]) <= 1:  # no path leaps over it
            found.add(node)
        earliest = min([earliest, *(place[before] for before in inputs[node] if before in place)])
    return found
