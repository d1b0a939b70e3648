"""The loop that runs a model over batches, for evaluation, prediction, calibration and export."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from classifiers.data import Batch
from classifiers.data.loading.sampler import evaluation_steps
from classifiers.device import Precision
from classifiers.device.distributed import start_maximum
from classifiers.device.kernels import inference_kernels
from classifiers.utils.errors import Stopped
from classifiers.utils.logs import progress_bar

_END = object()


def run_batches(
    forward: Callable[[Any], Any], batches: Iterable[Any], precision: Precision | None = None
) -> Iterator[tuple[Any, Any]]:
    """Yields each batch with `forward(batch)`, which runs without gradients.

    The output is None for a batch in which no image could be read. The caller puts the model in
    evaluation mode. Gradients and autocast are as the caller had them whenever this yields.

    Args:
        precision: selects autocast. By default, none is applied.
    """
    for batch in batches:
        outputs = None
        if not isinstance(batch, Batch) or len(batch[1]):
            autocast = precision.autocast() if precision else nullcontext()
            with torch.no_grad(), autocast, inference_kernels():
                outputs = forward(batch)
        yield batch, outputs


def in_lockstep(batches: Iterable[Any], stop_signal: Callable[[], int]) -> Iterator[Any]:
    """Yields this rank's batches, in step with all other ranks, so that they can stop together.

    Raises `Stopped` on every rank once `stop_signal` returns a signal's number on any of them.
    """
    remaining = iter(batches)
    while True:
        batch = next(remaining, _END)
        signal, any_rank_has_more = start_maximum(stop_signal(), batch is not _END)()
        if signal:
            raise Stopped(signal)
        if not any_rank_has_more:
            return
        if batch is not _END:
            yield batch


def readable_batches(loader: Any, indices: np.ndarray, title: str) -> Generator[Batch, None, None]:
    """Loads the images with these `indices`, in that order, and shows a progress bar.

    The loader must be an evaluation loader from `build_data_loader`. Empty batches are skipped.
    """
    steps = evaluation_steps(len(indices), loader.batch_size)
    batches = loader.load(step._replace(indices=indices[step.indices].tolist()) for step in steps)
    with progress_bar(batches, title, len(steps), leave=False) as bar:
        yield from (batch for batch in bar if batch.indices)
