"""Checks that the loader delivers the right pixels to the device."""

import math
import random
import time
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from PIL import Image, ImageOps

from classifiers.data import Batch, ImageDataset, TrainTransform, build_data_loader
from classifiers.device import CPU, Device
from classifiers.doctor.checks import SKIPPED, Outcome, verdict
from classifiers.doctor.context import CheckContext
from classifiers.doctor.samples import photos
from classifiers.utils.sizes import shape_of

_BATCH, _COPIES = 16, 16
_BUSY_SECONDS = 0.03  # longer than a batch takes to load, so that the host runs ahead
# The limit on an image's mean error, out of 255. Decoders differ in how they smooth colour.
_MAX_LEVELS = 5


def _batches(
    context: CheckContext, device: Device, count: int, pipeline: str = "cpu"
) -> Iterator[Batch]:
    dataset = ImageDataset(str(photos(context)), "train", TrainTransform())
    loader = build_data_loader(dataset, _BATCH, seed=0, pipeline=pipeline)
    loader.device = device
    return islice(loader, count)


def copies(context: CheckContext) -> Outcome:
    """Checks that batches arrive intact on a GPU that is busy with other work."""
    device = context.device()
    if not device.is_gpu:
        return Outcome(SKIPPED, f"batches are not pinned and copied for the {device}")
    keep_busy, on_device = _busy_work(device), []
    for images, labels in _batches(context, device, _COPIES):
        early = images.clone()  # wrong if it does not wait for the copy
        keep_busy()
        on_device.append((early, images.clone(), labels.clone()))  # wrong if the memory is reused
    num_wrong = sum(
        not all(torch.equal(a.cpu(), b) for a, b in zip(received, (images, images, labels)))
        for received, (images, labels) in zip(on_device, _batches(context, CPU, _COPIES))
    )
    summary = f"{_COPIES - num_wrong} of {_COPIES} batches reach a busy device intact"
    return verdict(not num_wrong, summary, wrong=num_wrong)


def _busy_work(device: Device) -> Callable[[], None]:
    """Returns a function that queues `_BUSY_SECONDS` of work on the device, whatever its speed."""
    for side in (256, 1024, 4096):
        matrix = torch.ones(side, side).to(device.torch)
        for _ in range(2):  # the first loads the kernel
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            device.synchronize()
        if (seconds := time.perf_counter() - start) > _BUSY_SECONDS / 64:
            break

    def work() -> None:
        for _ in range(math.ceil(_BUSY_SECONDS / seconds)):
            torch.mm(matrix, matrix)

    return work


def pixels(context: CheckContext) -> Outcome:
    """Checks that both pipelines give nearly the same images as Pillow."""
    device, errors = context.device(), {}
    for pipeline in ("cpu", "gpu"):
        (batch,) = _batches(context, device, 1, pipeline)
        expected = np.stack(
            [_pillow_reference(*sample) for sample in zip(batch.paths, batch.seeds)]
        )
        actual = batch[0].cpu().permute(0, 2, 3, 1).numpy()
        errors[pipeline] = float(np.abs(actual - expected).mean((1, 2, 3)).max())
    differences = " and ".join(
        f"{error:.1f} with pipeline={name}" for name, error in errors.items()
    )
    summary = (
        f"images differ from Pillow's by at most {differences} (of 255; the limit is {_MAX_LEVELS})"
    )
    outcome = verdict(max(errors.values()) <= _MAX_LEVELS, summary, **errors)
    if errors["cpu"] <= _MAX_LEVELS < errors["gpu"]:
        outcome.fix = "Leave dataloader.pipeline=cpu."
    return outcome


def _pillow_reference(path: str, seed: int) -> np.ndarray:
    with Image.open(path) as whole:
        crop = (transform := TrainTransform()).crop(*whole.size, random.Random(seed))
        image = whole.crop(crop.box).resize(shape_of(transform.size), Image.Resampling.BILINEAR)
    return np.asarray(ImageOps.mirror(image) if crop.flip else image, np.float32)
