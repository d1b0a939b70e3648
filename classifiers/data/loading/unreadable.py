"""Replaces and reports unreadable samples, and stops the work when there are too many."""

import contextlib
import logging
from collections.abc import Callable, Collection
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from classifiers.data.datasets.labels import class_masks, classes_of, labels_of, path_of
from classifiers.data.loading.sampler import replacement
from classifiers.device.distributed import gather_all
from classifiers.utils.errors import UserError, some_of

T = TypeVar("T")
logger = logging.getLogger(__name__)
MAX_UNREADABLE = 0.1  # the default limit, as a fraction of the images
_ATTEMPTS = 64
_MIN_READS = 2000  # the failure rate is taken over at least this many reads


def load_or_replace(
    load: Callable[[int], T], index: int, seed: int, num_candidates: int, failures: dict[int, str]
) -> tuple[int, T] | None:
    """Loads the sample at `index`, or a random replacement if it is unreadable.

    Args:
        load: loads a sample by its index, and raises `OSError` if it cannot.
        index: the sample to try first.
        seed: chooses the replacements.
        num_candidates: replacements have an index below this. With 0, nothing is replaced.
        failures: receives the reason for each failure, by index.

    Returns:
        The index that was loaded and the result of `load`, or None if every attempt failed.
    """
    for attempt in range(_ATTEMPTS):
        try:
            return index, load(index)
        except OSError as error:
            failures[index] = str(error)
            if not num_candidates:
                break
            index = replacement(seed, attempt, num_candidates)
    return None


def are_too_many(num_unreadable: int, num_tried: int, limit: float) -> bool:
    """Whether the limit is exceeded. One bad file is always allowed, unless the limit is 0."""
    return num_unreadable > max(limit * num_tried, 1 if limit else 0)


def class_members(dataset: Any) -> dict[str, np.ndarray]:
    """Returns the indices of each class's samples, or nothing if the labels are not available."""
    labels, dataset = np.empty(0), getattr(dataset, "labelled", dataset)  # see `PartlyLabelled`
    with contextlib.suppress(ValueError):  # it has no labels, or they are no array
        labels = labels_of(dataset)
    if len(labels) != len(dataset):
        return {}
    if labels.ndim == 2:
        members = dict(enumerate(map(np.flatnonzero, class_masks(dataset).T)))
    elif labels.ndim == 1 and labels.dtype.kind in "iu":
        order = np.argsort(labels, kind="stable")
        numbers, starts = np.unique(labels[order], return_index=True)
        members = dict(zip(numbers.tolist(), np.split(order, starts[1:])))
    else:
        return {}
    names = dict(enumerate(classes_of(dataset) or ()))
    return {names.get(n, str(n)): indices for n, indices in members.items() if len(indices)}


class UnreadableLog:
    """Logs each unreadable file once, and raises `UserError` when there are too many."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.reasons: dict[int, str] = {}
        self._failed_on_this_rank: set[int] = set()
        self._reads = self._num_shared = 0

    def note(self, failures: dict[int, str]) -> None:
        """Logs the failures that have not been logged before."""
        for index, reason in failures.items():
            if index not in self.reasons:
                self.reasons[index] = reason
                logger.warning(f"Unreadable image {path_of(self.dataset, index)}: {reason}")

    def share(self) -> None:
        """Exchanges the failures among the ranks, so that rank 0 logs them all.

        Every rank must call this.
        """
        new_failures = dict(islice(self.reasons.items(), self._num_shared, None))
        for failures in gather_all(new_failures):
            self.note(failures)
        self._num_shared = len(self.reasons)

    def check(self, failures: dict[int, str], reads: int, limit: float, complete: bool) -> None:
        """Counts a training batch's failures, and raises `UserError` if there are too many.

        It also raises if the batch is not `complete`, which means that no readable replacement was
        found.
        """
        self._failed_on_this_rank.update(failures)
        self._reads += reads + len(failures)
        tried = min(len(self.dataset), max(self._reads, _MIN_READS))
        if len(self._failed_on_this_rank) > limit * tried or not complete:
            index, reason = next(iter(failures.items()))
            raise UserError(
                f"{len(self._failed_on_this_rank):,} training images are unreadable, more than the "
                f"limit of {limit:.0%}. One of them is {path_of(self.dataset, index)}: {reason}. "
                "List them with `classifiers check`, or raise dataloader.train.max_unreadable."
            )

    def check_share(
        self, failed: Collection[int], num_tried: int, limit: float, key: str | None
    ) -> None:
        """Raises `UserError` if too large a fraction of the images of one pass is unreadable.

        Args:
            failed: the indices of the unreadable images.
            num_tried: the number of images that the pass tried to read.
            limit: the largest fraction that is allowed.
            key: the config key that sets `limit`, if the command has one.
        """
        if are_too_many(len(failed), num_tried, limit):
            raise UserError(
                f"{len(failed):,} of {num_tried:,} images are unreadable, more than the limit of "
                f"{limit:.0%}, so the rest may not stand for the dataset. {self._advice(failed)}"
                + (f" To go on without them, raise {key}." if key else "")
            )

    def check_classes(
        self, failed: Collection[int], limit: float, key: str | None, training: bool = False
    ) -> None:
        """Raises `UserError` if every image of a class is unreadable, unless the limit is 1.

        In evaluation, a class with a single image is exempt: it counts only as one bad file.
        """
        if limit >= 1 or not len(failed):
            return
        has_failed = np.zeros(len(self.dataset), bool)
        has_failed[list(failed)] = True
        lost_classes = {
            name: indices
            for name, indices in class_members(self.dataset).items()
            if has_failed[indices].all() and (training or len(indices) > 1)
        }
        if lost_classes:
            raise UserError(
                f"Every {'training ' if training else ''}image of the class "
                f"{some_of(lost_classes)} is unreadable, so it cannot be "
                f"{'learnt' if training else 'scored'}. "
                + self._advice(next(iter(lost_classes.values())).tolist())
                + (f" To go on without them, set {key}=1." if key else "")
            )

    def _advice(self, failed: Collection[int]) -> str:
        index = min(failed)
        reason = f": {self.reasons[index]}" if index in self.reasons else ""
        return (
            f"One of them is {path_of(self.dataset, index)}{reason}. Restore or remove them; "
            "`classifiers check` lists them all."
        )
