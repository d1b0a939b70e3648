"""Times a model's forward pass on this machine. Reading and decoding an image are not included."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.evaluation.evaluator import inference_context

from classifiers.device import Device, Precision
from classifiers.inference.loop import run_batches

_SECONDS, _MOST_PASSES = 0.3, 15


def latency_ms(model: Any, shape: Sequence[int]) -> float:
    """Returns the milliseconds that a `ClassificationNet` takes for one image, in float32."""
    return 1000 * _median_seconds(model, (1, 3, *shape), Precision(Device(model.device)), 3)


def forward_seconds(model: Any, shape: Sequence[int], precision: Precision) -> float:
    """Returns the seconds that it takes for each image of a batch."""
    count = 64 if precision.device.is_gpu else 4
    return _median_seconds(model, (count, 3, *shape), precision, 1) / count


def _median_seconds(model: Any, shape: Sequence[int], precision: Precision, fewest: int) -> float:
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, tuple(shape), generator=generator, dtype=torch.uint8)
    times: list[float] = []
    with inference_context(model):
        # The first pass of a new shape is slow, so it is left out.
        while len(times) <= fewest or (sum(times) < _SECONDS and len(times) <= _MOST_PASSES):
            start = time.perf_counter()
            list(run_batches(lambda batch: model(batch).cpu(), [(images, None)], precision))
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
