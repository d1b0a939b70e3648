"""Chooses which layers run in int8, and their ranges, on training images.

It goes by the noise that int8 adds to the scores, as a share of how much the scores vary between
images. That needs no labels. A model's accuracy on its own training images would say little.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from classifiers.deploy.decoding import Decoder
from classifiers.deploy.export import import_onnx
from classifiers.deploy.int8_graph import (
    Layer,
    Range,
    Statistics,
    joined_tensors,
    layers_of,
    quantized,
)
from classifiers.runtime.providers import Runner, open_runner
from classifiers.utils.logs import progress_bar

_NOISE_PER_POINT, _LEAST_NOISE = 0.03, 0.02  # what is allowed for each point of `max_loss`
_IMAGES_FOR_LAYER, _IMAGES_FOR_MODEL = 6, 32
_SAMPLED_VALUES = 50_000
_FLOOR = -6.0  # below this, activations such as SiLU and hard swish are practically zero


class Choice(NamedTuple):
    layers: list[Layer]
    num_layers: int
    statistics: Statistics


def choose_layers(model: Any, images: np.ndarray, decoder: Decoder, max_loss: float) -> Choice:
    """Returns as many layers as keep the noise within what `max_loss` points allow."""
    layers, allowed = layers_of(model.graph), max(_NOISE_PER_POINT * max_loss, _LEAST_NOISE) ** 2
    statistics, narrow = _measure(model, layers, images)
    noise = _NoiseMeter(model, images[:_IMAGES_FOR_MODEL], decoder, statistics)
    if noise.of(layers) <= allowed:
        return Choice(layers, len(layers), statistics)
    costs = {}
    for layer in progress_bar(layers, "finding sensitive layers", len(layers), leave=False):
        costs[layer] = _choose_ranges(layer, noise, narrow, allowed / len(layers) / 2)
    # Large layers come first among equals, since they save the most space and time.
    ranked = sorted(layers, key=lambda layer: costs[layer] / layer.size**0.5)
    good, bad = 0, len(ranked) + 1
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if noise.of(ranked[:middle]) <= allowed else (good, middle)
    return Choice(ranked[:good], len(layers), statistics)


def _choose_ranges(
    layer: Layer, noise: "_NoiseMeter", narrow: dict[str, Range], negligible: float
) -> float:
    """Keeps the ranges with which this layer alone adds the least noise, and returns that noise."""
    ranges, least = noise.statistics.ranges, noise.of([layer], _IMAGES_FOR_LAYER)
    for change in _other_ranges(layer, ranges, narrow):
        if least <= negligible:
            break
        before = {name: ranges[name] for name in change}
        ranges.update(change)
        if (amount := noise.of([layer], _IMAGES_FOR_LAYER)) < least:
            least = amount
        else:
            ranges.update(before)
    return least


def _other_ranges(
    layer: Layer, ranges: dict[str, Range], narrow: dict[str, Range]
) -> Iterator[dict[str, Range]]:
    yield {name: narrow[name] for name in layer.tensors}
    for output in layer.tensors[1:]:
        if ranges[output][0] < _FLOOR:
            yield {output: (_FLOOR, ranges[output][1])}


def _runner(model: Any) -> Runner:
    return open_runner(model.SerializeToString(), "cpu", torch.get_num_threads())


def _measure(
    model: Any, layers: list[Layer], images: np.ndarray
) -> tuple[Statistics, dict[str, Range]]:
    """Returns each tensor's statistics, and a narrower range that leaves out its rare values."""
    names = [*(name for layer in layers for name in layer.tensors), *joined_tensors(model.graph)]
    declared = [output.name for output in model.graph.output]
    (probe := type(model)()).CopyFrom(model)
    added = [name for name in dict.fromkeys(names) if name not in declared]
    probe.graph.output.extend(import_onnx().ValueInfoProto(name=name) for name in added)
    run, ends = _runner(probe), {name: list[list[float]]() for name in names}
    means: dict[str, Any] = dict.fromkeys(names, 0.0)
    for image in progress_bar(images, "measuring ranges", len(images), leave=False):
        for name, values in zip([*declared, *added], run(image[None])):
            if name in ends:
                sample = values.ravel()[:: values.size // _SAMPLED_VALUES | 1]
                rare = len(sample) // 5000
                inner = np.partition(sample, (rare, -rare - 1))[[rare, -rare - 1]]
                ends[name].append([values.min(), values.max(), *inner])
                means[name] += values.mean((0, *range(2, values.ndim))) / len(images)
    wide, narrow = {}, {}
    for name, rows in ends.items():  # quantiles, so that one odd image does not widen every range
        lows, highs = np.quantile(rows, (0.1, 0.9), axis=0).tolist()
        wide[name], narrow[name] = (lows[0], highs[1]), (lows[2], highs[3])
    return Statistics(wide, means), narrow


class _NoiseMeter:
    """Measures the variance that int8 layers add to the scores, as a share of their own."""

    def __init__(
        self, model: Any, images: np.ndarray, decoder: Decoder, statistics: Statistics
    ) -> None:
        self.model, self.images, self.statistics = model, images, statistics
        self.columns = [output.part.logits for output in decoder.outputs]
        self.exact = self._scores(model, len(images))

    def _scores(self, model: Any, count: int) -> np.ndarray:
        run = _runner(model)
        return np.concatenate([run(image[None])[0] for image in self.images[:count]]).astype(float)

    def of(self, layers: list[Layer], count: int = _IMAGES_FOR_MODEL) -> float:
        """Returns the largest share among the model's outputs, on the first `count` images."""
        scores = self._scores(quantized(self.model, layers, self.statistics, False), count)
        errors, variances = np.square(scores - self.exact[:count]), self.exact.var(0)
        return max(errors[:, part].mean() / (variances[part].mean() or 1) for part in self.columns)
