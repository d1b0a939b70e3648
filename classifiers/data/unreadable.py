"""What happens to a sample that cannot be read."""

import logging
from collections.abc import Callable
from itertools import islice
from typing import Any, TypeVar

from classifiers.data.batch import path_of
from classifiers.data.sampler import replacement
from classifiers.device.distributed import gather_all
from classifiers.errors import UserError

T = TypeVar("T")
logger = logging.getLogger(__name__)
_ATTEMPTS = 64
_ENOUGH_TO_JUDGE = 2000  # reads after which their share of failures stands for the dataset's


def load_or_replace(
    load: Callable[[int], T], index: int, seed: int, pool: int, failures: dict[int, str]
) -> tuple[int, T] | None:
    """Loads a sample, or else one of the first `pool`, chosen by `seed`. None if that fails too."""
    for attempt in range(_ATTEMPTS):
        try:
            return index, load(index)
        except OSError as error:
            failures[index] = str(error)
            if not pool:
                break
            index = replacement(seed, attempt, pool)
    return None


class UnreadableLog:
    """Names each unreadable file once, and stops training when there are too many."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.reasons: dict[int, str] = {}
        self._own: set[int] = set()
        self._reads = self._shared = 0

    def note(self, failures: dict[int, str]) -> None:
        for index, reason in failures.items():
            if index not in self.reasons:
                self.reasons[index] = reason
                logger.warning(f"Unreadable image {path_of(self.dataset, index)}: {reason}")

    def share(self) -> None:
        """Tells each rank, and so the console, what the others found. All ranks must call it."""
        fresh = dict(islice(self.reasons.items(), self._shared, None))
        for failures in gather_all(fresh):
            self.note(failures)
        self._shared = len(self.reasons)

    def check(self, failures: dict[int, str], reads: int, limit: float, complete: bool) -> None:
        self._own.update(failures)
        self._reads += reads + len(failures)
        tried = min(len(self.dataset), max(self._reads, _ENOUGH_TO_JUDGE))
        if len(self._own) > limit * tried or not complete:
            index, reason = next(iter(failures.items()))
            raise UserError(
                f"{len(self._own):,} training images are unreadable, more than the limit of "
                f"{limit:.0%}; for one, {path_of(self.dataset, index)}: {reason}. List them with "
                "`classifiers check`, or raise dataloader.train.max_unreadable."
            )
