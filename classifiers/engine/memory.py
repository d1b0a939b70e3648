"""Explains an out-of-memory error, by trying smaller batches until one fits.

The job still ends, but its message names a setting that works. Each rank tries on its own, with
no collective operation, since the other ranks may be waiting anywhere.
"""

import contextlib
import gc
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from detectron2.evaluation.evaluator import inference_context
from detectron2.utils import comm
from torch import nn

from classifiers.data import Batch
from classifiers.engine.tester import Tester
from classifiers.engine.trainer import Trainer, batch_size_of, is_pair
from classifiers.utils.errors import UserError
from classifiers.utils.sizes import shape_of

logger = logging.getLogger(__name__)
_SPARE = 16  # a trial takes one more image in this many, since memory fragments over a run
_STATES = 2  # tensors that an optimizer keeps for each parameter, as Adam and LAMB do
SMALLER = "Lower the image size, choose a smaller network, or stop what else uses the device."


def out_of_memory(error: BaseException, advice: str, during: str = "") -> UserError:
    reason = str(error).partition(". GPU")[0].rstrip(".")
    return UserError(f"The device is out of memory{during}: {reason}. {advice}")


@contextlib.contextmanager
def advising(trainer: Trainer, checkpoints_gradients: bool) -> Iterator[None]:
    """Adds advice to an out-of-memory error in training.

    It wraps the whole loop, so that no hook sees the model after the trials.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        if not batch_size_of(trainer.batch):
            raise
        _release(error)
        advice = _training_advice(trainer, checkpoints_gradients)
        raise out_of_memory(error, advice, f" at iteration {trainer.iter}") from error


def _training_advice(trainer: Trainer, checkpoints_gradients: bool) -> str:
    batch, size = _at_full_size(trainer), batch_size_of(trainer.batch)
    trainer.net.zero_grad()
    weights = [weight for weight in trainer.net.parameters() if weight.requires_grad]
    stateless = [weight for weight in weights if not trainer.optimizer.state.get(weight)]
    _keep_statistics_local(trainer.net)

    def step(images: int) -> None:
        room = [torch.empty_like(weight) for weight in weights + _STATES * stateless]
        with trainer.precision.autocast():
            losses = trainer.net(_first(batch, images))
        total: Any = sum(losses.values()) if isinstance(losses, Mapping) else losses
        torch.autograd.grad(total, weights, allow_unused=True)  # DDP would join in `backward`
        del room  # for the gradients of earlier parts, and for the optimizer

    if not (parts := _fewest_parts(step, size, trainer.accumulate)):
        further = "" if checkpoints_gradients else " Or try train.gradient_checkpointing=true."
        return f"Not even one image at a time trains. {SMALLER}{further}"
    images = math.ceil(size / parts)
    fits = f"A trial with {images} of this process's {size} images at a time fitted."
    if is_pair(batch):
        return f"{fits} Set train.accumulate={parts}, which keeps the batch as it is."
    return f"{fits} Lower the batch of dataloader.train to {images * comm.get_world_size()} in all."


class AdvisingTester(Tester):
    """A `Tester` that names a batch size that fits when evaluation runs out of memory."""

    def score(self, model: nn.Module, ema: nn.Module | None = None) -> dict[str, Any]:
        try:
            return super().score(model, ema)
        except torch.OutOfMemoryError as error:
            _release(error)
            batch = next(iter(self.split.loader), None)
            if not (size := batch_size_of(batch)):
                raise

            def step(images: int) -> None:
                with inference_context(model), torch.no_grad(), self._precision.autocast():
                    model(_first(batch, images))

            advice = f"Not even one image at a time fits. {SMALLER}"
            if parts := _fewest_parts(step, size, 1):
                images = math.ceil(size / parts)
                advice = f"Set dataloader.test.batch_size={images}, which fitted in a trial."
            raise out_of_memory(error, advice, " in evaluation") from error


def _fewest_parts(step: Callable[[int], None], size: int, parts: int) -> int | None:
    """Doubles `parts` until `step` succeeds on one part of `size` images. None if none does."""
    logger.info("Out of memory. Trying fewer images at a time, to find a setting that fits.")
    while parts < size:
        parts = min(2 * parts, size)
        images = math.ceil(size / parts)
        try:
            step(images + images // _SPARE)
            return parts
        except (RuntimeError, ValueError) as error:  # also cuDNN's, and BatchNorm's for one value
            logger.debug(f"{images} images at a time fail: {error}")
            _release(error)
    return None


def _release(error: BaseException) -> None:
    """Frees the activations that the frames of the error's traceback still hold."""
    traceback.clear_frames(error.__traceback__)
    gc.collect()


def _at_full_size(trainer: Trainer) -> Any:
    """With progressive resizing, the setting must also fit the run's last stage."""
    batch, transform = trainer.batch, trainer.split.transform
    if not isinstance(batch, Batch) or not getattr(transform, "start_size", None):
        return batch
    image = batch[0].new_zeros(3, *shape_of(transform.size))  # type: ignore[union-attr]
    return Batch((image.expand(len(batch[0]), -1, -1, -1), batch[1]), batch.indices, batch.seeds)


def _keep_statistics_local(model: nn.Module) -> None:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.SyncBatchNorm)]
    if layers and dist.is_initialized():
        alone = dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        for layer in layers:
            layer.process_group = alone


def _first(batch: Any, count: int) -> Any:
    """The first images of a pair, of a dict of tensors, or of detectron2's list of dicts."""
    if isinstance(batch, Batch):
        return batch.part(0, count)
    if isinstance(batch, Mapping):
        return {key: _cut(value, count) for key, value in batch.items()}
    return [_cut(item, count) for item in batch] if torch.is_tensor(batch[0]) else batch[:count]


def _cut(value: Any, count: int) -> Any:
    has_rows = value.dim() if torch.is_tensor(value) else isinstance(value, list | tuple)
    return value[:count] if has_rows else value
