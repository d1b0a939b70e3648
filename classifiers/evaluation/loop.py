"""`evaluate`: runs a model over a loader and passes its outputs to an evaluator."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.evaluator import inference_context
from torch import nn

from classifiers.data.loading.loader import EvalLoader
from classifiers.data.loading.readability import TEST_LIMIT_KEY
from classifiers.data.splits import Split
from classifiers.device import CPU, Device, Precision
from classifiers.device.allocator import reusing_memory
from classifiers.device.distributed import copy_from_main, gather_all
from classifiers.evaluation.accuracy import ClassificationAcc, builtin_evaluators
from classifiers.inference.flipping import FlipAveraged
from classifiers.inference.loop import in_lockstep, run_batches
from classifiers.utils.logs import progress_bar


def evaluate(
    model: nn.Module,
    loader: Any,
    evaluator: DatasetEvaluator | None = None,
    *,
    precision: Precision | None = None,
    stop_signal: Callable[[], int] = lambda: 0,
) -> dict[str, Any]:
    """Scores a model. It is like detectron2's `inference_on_dataset`, but waits less for a GPU.

    In a distributed job, all ranks must call it, and all of them get the results.

    Args:
        model: takes a batch of `(images, labels)` and returns logits.
        loader: yields such batches.
        evaluator: computes the metrics. By default, it is a `ClassificationAcc`.
        precision: the precision of the forward pass. By default, it is fp32.
        stop_signal: returns a signal's number when the evaluation should stop, and otherwise 0.

    Returns:
        The evaluator's metrics by name, with arrays and tensors converted to lists and numbers.

    Raises:
        UserError: more images are unreadable than the loader's `max_unreadable` allows, or all
            images of a class are.
        Stopped: `stop_signal` reported a signal.
    """
    evaluator, split = evaluator or ClassificationAcc(), Split(loader)
    precision = precision or Precision(next((Device(p.device) for p in model.parameters()), CPU))
    # Each rank has its own BatchNorm statistics, and rank 0's are the ones that are saved.
    copy_from_main(model.buffers(), precision.device)
    evaluator.reset()
    averages_flips = any(part.flip_averaging for part in builtin_evaluators(evaluator))
    forward = FlipAveraged(model) if averages_flips else model
    bar = progress_bar(loader, "evaluating", split.num_batches, leave=False)
    with bar, inference_context(model), torch.no_grad(), reusing_memory(precision.device):
        for batch, outputs in run_batches(forward, in_lockstep(bar, stop_signal), precision):
            evaluator.process(batch, torch.empty(0, 1) if outputs is None else outputs)
    split.share_unreadable()
    if isinstance(loader, EvalLoader):
        failed = set[int]().union(*gather_all(loader.failed))
        loader.require_readable(failed, len(loader.dataset), TEST_LIMIT_KEY)
    # Many evaluators return their results only on rank 0.
    return gather_all(_without_arrays(evaluator.evaluate() or {}))[0]


def _without_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value
