"""Finds the layers whose output is a feature map, with one cell for each part of the image.

A tensor's shape is ambiguous: 1,024 numbers may be 32 x 32 tokens or a pooled vector. So each
possible layout is tested by adding faint noise to one half of the image, and then to the other
half. In a true feature map, a cell changes more when the noise is in its own half.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from classifiers.modeling.classification_net import ClassificationNet

Grid = tuple[int, int]  # rows and columns
# The key is the layer and a count of its calls so far.
Outputs = dict[tuple[nn.Module, int], torch.Tensor]
# For each call that gives a feature map, the fields of its `FeatureMap` after `output`.
Layouts = dict[tuple[nn.Module, int], tuple[Any, ...]]
_MOST_EXTRA_TOKENS = 16  # class, register and distillation tokens
_NOISE_SHARE = 0.05  # stronger noise upsets every cell of a network that pools globally
_LEAST_AGREEMENT = 0.5
_MARGIN = 0.02  # how much better a less common layout must agree to be chosen


class FeatureMap(NamedTuple):
    """A layer's output for one image. Its cells fill `grid` row by row, from the token `first`."""

    output: torch.Tensor
    channel_dim: int
    grid: Grid
    first: int = 0

    def cells(self, values: torch.Tensor) -> torch.Tensor:
        """Rearranges a tensor of the output's shape into cells x channels."""
        return self._tokens(values)[self.first : self.first + math.prod(self.grid)].float()

    def extra_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the tokens that are not cells, such as a class token."""
        tokens = self._tokens(values)
        return torch.cat([tokens[: self.first], tokens[self.first + math.prod(self.grid) :]])

    def gradient(self, of: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(of, self.output, retain_graph=True, materialize_grads=True)[0]

    def _tokens(self, values: torch.Tensor) -> torch.Tensor:
        return values.movedim(self.channel_dim, -1).flatten(0, -2)


def layer_outputs(model: ClassificationNet, images: torch.Tensor) -> tuple[torch.Tensor, Outputs]:
    """Runs one image. Returns its logits, and the outputs of all layers in the order they ran."""
    outputs: Outputs = {}
    calls: Counter[nn.Module] = Counter()

    def record_output(layer: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) and output else output
        calls[layer] += 1
        if torch.is_tensor(output):
            outputs[layer, calls[layer]] = output

    with contextlib.ExitStack() as stack:
        for layer in model.model.modules():
            # TorchScript modules do not accept hooks
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(record_output))
        return model.logits(images)[0], outputs


def feature_maps(
    model: ClassificationNet, image: torch.Tensor, outputs: Outputs, layouts: Layouts | None = None
) -> list[FeatureMap]:
    """Returns those of `outputs` that are feature maps and have gradients.

    Args:
        image: the 3 x H x W uint8 image that produced them.
        layouts: keeps what was found, so that further images of this size need no search.
    """
    if layouts and layouts.keys() <= outputs.keys():
        return [FeatureMap(outputs[call], *layout) for call, layout in layouts.items()]
    size = image.shape[1], image.shape[2]
    # Dividing the image along its diagonal makes any other order of cells fail the test, even a
    # transposed one.
    down, across = ((torch.arange(side) + 0.5) / side for side in size)
    is_upper = across > down[:, None]
    plain, noise = (
        model.normalize(x[None].to(model.device)).clone() for x in (image, _noise(size))
    )
    noisy = plain.lerp(noise, _NOISE_SHARE)
    with torch.no_grad():
        upper, lower = (
            layer_outputs(model, torch.where(half.to(model.device), noisy, plain))[1]
            for half in (is_upper, ~is_upper)
        )
    maps: dict[int, FeatureMap] = {}  # a container gives the same tensor as its last layer
    grids: dict[Grid, None] = {}
    for call, output in outputs.items():
        changed = [half[call] for half in (upper, lower) if call in half]
        if id(output) in maps or [other.shape for other in changed] != [output.shape] * 2:
            continue
        # If an earlier map of this size passed the test, this one only has to not contradict it.
        has_tested_grid = output.dim() == 4 and tuple(output.shape[2:]) in grids
        min_agreement = -_LEAST_AGREEMENT if has_tested_grid else _LEAST_AGREEMENT
        for layout in _layouts(output, list(grids), size) if output.requires_grad else ():
            if (agreement := _agreement(layout, changed, is_upper)) >= min_agreement:
                maps[id(output)], min_agreement = layout, max(agreement + _MARGIN, _LEAST_AGREEMENT)
        if id(output) in maps and output.dim() == 4:
            grids[maps[id(output)].grid] = None
        if id(output) in maps and layouts is not None:
            layouts[call] = maps[id(output)][1:]
    return list(maps.values())


def _noise(size: Grid) -> torch.Tensor:
    """Returns fine noise on top of coloured blocks, so that some of it survives any pooling."""
    generator = torch.Generator().manual_seed(1234)
    blocks = nn.functional.interpolate(torch.rand(1, 3, 16, 16, generator=generator), size)[0]
    return (127 * (blocks + torch.rand(3, *size, generator=generator))).byte()


def _agreement(layout: FeatureMap, changed: list[torch.Tensor], is_upper: torch.Tensor) -> float:
    """Returns the correlation between the half a cell lies in and the half that affects it more."""
    cells = layout.cells(layout.output.detach())
    by_upper, by_lower = ((layout.cells(other) - cells).norm(dim=1).cpu() for other in changed)
    response = ((by_upper - by_lower) / (by_upper + by_lower)).nan_to_num(0)
    place = nn.functional.adaptive_avg_pool2d(is_upper[None].float(), layout.grid).flatten()
    return float(torch.stack([response, place]).corrcoef()[0, 1].nan_to_num(0))


def _layouts(output: torch.Tensor, earlier: list[Grid], size: Grid) -> Iterator[FeatureMap]:
    """Yields the layouts that the output's shape allows, starting with the most common."""
    layouts = []
    if output.dim() == 4 and len(output) == 1:
        _, first, second, third = output.shape
        layouts = [FeatureMap(output, 1, (second, third)), FeatureMap(output, 3, (first, second))]
        # A grid has the image's aspect ratio, apart from rounding and cells lost at the edges.
        layouts.sort(key=lambda layout: _distortion(layout.grid, size))
        if _distortion(layouts[1].grid, size) > _distortion(layouts[0].grid, size) + 0.1:
            layouts.pop()
    elif output.dim() == 3 and 1 in output.shape[:2] and output.shape[2] > 1:
        count = output.shape[0] * output.shape[1]
        if grid := _token_grid(count, earlier, size):
            extra = count - math.prod(grid)
            layouts = [FeatureMap(output, 2, grid, first) for first in dict.fromkeys((extra, 0))]
    return (layout for layout in layouts if math.prod(layout.grid) > 1)


def _distortion(grid: Grid, size: Grid) -> float:
    return abs(math.log(grid[0] / grid[1] * size[1] / size[0]))


def _token_grid(count: int, earlier: list[Grid], size: Grid) -> Grid | None:
    """Infers the grid that a flat sequence of `count` tokens came from.

    The candidates are the grids of earlier maps, such as the patch embedding, halved up to five
    times. If there is no earlier map, they are the grids of square patches of any size.
    """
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
        if 0 <= count - math.prod(grid) <= min(_MOST_EXTRA_TOKENS, math.prod(grid)):
            return grid
    return None
