"""The evaluation loop."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.evaluator import inference_context
from torch import nn

from classifiers.data import Batch
from classifiers.data.splits import Split
from classifiers.device import CPU, Device, Precision
from classifiers.device.distributed import copy_from_main, gather_all, start_maximum
from classifiers.errors import Stopped
from classifiers.evaluation.accuracy import ClassificationAcc, ours_among
from classifiers.evaluation.flipping import FlipAveraged
from classifiers.logs import progress_bar

_END = object()


def evaluate(
    model: nn.Module,
    loader: Any,
    evaluator: DatasetEvaluator | None = None,
    *,
    precision: Precision | None = None,
    stop_signal: Callable[[], int] = lambda: 0,
) -> dict[str, Any]:
    """Like detectron2's `inference_on_dataset`, but it seldom waits for the device.

    All ranks must call it, and all get the results.

    Args:
        evaluator: by default, a `ClassificationAcc`.
        precision: by default, fp32.
        stop_signal: gives a signal's number once the evaluation should end with `Stopped`.
    """
    evaluator, split = evaluator or ClassificationAcc(), Split(loader)
    precision = precision or Precision(next((Device(p.device) for p in model.parameters()), CPU))
    # Each rank has its own BatchNorm statistics, and rank 0's are the ones that are saved.
    copy_from_main(model.buffers(), precision.device)
    evaluator.reset()
    flips = any(part.flip_averaging for part in ours_among(evaluator))
    forward = FlipAveraged(model) if flips else model
    bar = progress_bar(loader, "evaluating", split.num_batches, leave=False)
    batches = iter(bar)
    with bar, inference_context(model), torch.no_grad():
        while True:
            data: Any = next(batches, _END)
            signal, anyone_has_more = start_maximum(stop_signal(), data is not _END)()
            if signal:
                raise Stopped(signal)
            if not anyone_has_more:
                break
            if isinstance(data, Batch) and not len(data[1]):  # all of it unreadable
                evaluator.process(data, torch.empty(0, 1))
            elif data is not _END:
                with precision.autocast():
                    outputs = forward(data)
                evaluator.process(data, outputs)
    split.share_unreadable()
    # Many evaluators answer only on rank 0.
    return gather_all(_without_arrays(evaluator.evaluate() or {}))[0]


def _without_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
