"""Checks before training whether too many images, or a whole class, are unreadable."""

from typing import Any

import numpy as np

from classifiers.data.loading.loader import EvalLoader, Loader
from classifiers.data.loading.sampler import evaluation_steps
from classifiers.data.loading.unreadable import class_members

TRAIN_LIMIT_KEY = "dataloader.train.max_unreadable"
TEST_LIMIT_KEY = "dataloader.test.max_unreadable"
_SAMPLE_SIZE, _BATCH_SIZE = 256, 32


def check_training_images(loader: Any) -> None:
    """Raises `UserError` if a class has no readable training image.

    The fraction of unreadable images is not checked here: the loader does that during training.
    """
    if isinstance(loader, Loader):
        failed = _unreadable_in_suspect_classes(loader)
        loader.unreadable.check_classes(failed, loader.max_unreadable, TRAIN_LIMIT_KEY, True)


def check_validation_images(loader: Any) -> None:
    """Raises now the `UserError` that the first evaluation would raise for unreadable images.

    It reads a random sample, and reads all the images only if many of the sample are unreadable.
    """
    if not isinstance(loader, EvalLoader):
        return
    order = np.random.default_rng(0).permutation(len(loader.dataset))
    sample, rest = order[:_SAMPLE_SIZE], order[_SAMPLE_SIZE:]
    failed = _unreadable_among(loader, sample)
    if len(failed) > loader.max_unreadable / 3 * len(sample):
        failed |= _unreadable_among(loader, rest)
    elif len(rest):
        failed |= _unreadable_in_suspect_classes(loader)
    loader.require_readable(failed, len(order), TEST_LIMIT_KEY)


def _unreadable_in_suspect_classes(loader: Loader) -> set[int]:
    """Reads more and more images of each class until one is readable. Returns those that failed."""
    suspects, failed = list(class_members(loader.dataset).values()), set[int]()
    start, stop = 0, 1
    while suspects:
        failed |= _unreadable_among(loader, np.concatenate([c[start:stop] for c in suspects]))
        suspects = [c for c in suspects if len(c) > stop and failed.issuperset(c[:stop].tolist())]
        start, stop = stop, 4 * stop
    return failed


def _unreadable_among(loader: Loader, indices: np.ndarray) -> set[int]:
    indices = np.unique(indices)
    # So few images are not worth starting worker processes for.
    threads = loader.num_workers if loader.transform else 0
    reader = EvalLoader(loader.dataset, _BATCH_SIZE, threads, loader.collate_fn)
    reader.unreadable = loader.unreadable  # so that each bad file is reported only once
    steps = evaluation_steps(len(indices), _BATCH_SIZE)
    for _ in reader.load(step._replace(indices=indices[step.indices].tolist()) for step in steps):
        pass
    return reader.failed
