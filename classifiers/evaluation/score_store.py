"""Keeps every class's score for every image in a temporary file, to save memory.

A score is the log-odds of a class's probability. It orders images as the probability does, but it
does not round to 0 or 1, which would make false ties.
"""

import contextlib
import itertools
import logging
import math
import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
from detectron2.utils import comm

from classifiers.device.distributed import gather_all

logger = logging.getLogger(__name__)
BLOCK = 2**20  # the number of scores that are processed at a time
_BYTES_IN_MEMORY = 2**24


def sort_keys(classes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns integers that sort by class first, and then by float32 score."""
    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0 into 0
    return (classes.astype(np.int64) << 32) + (bits ^ ((bits >> 31) & 0x7FFFFFFF)) + 2**31


class ScoreStore:
    """The scores of one process, in an unnamed temporary file that is deleted with this object.

    Attributes:
        positives: the int64 `sort_keys` of the scores that images have for their true classes.
        num_unknown: how many labels of each class are unknown.
        problem: the reason why the scores were discarded. It is empty if they were not.
    """

    def __init__(self, max_gb: float = math.inf) -> None:
        self.positives = bytearray()
        self.num_unknown: np.ndarray | int = 0
        self._unknown = bytearray()  # a bit for each score, in rows of whole bytes
        self.problem, self._max_gb, self._count, self._width = "", max_gb, 0, 1
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)

    def add(
        self, rows: np.ndarray, truth: np.ndarray | None = None, unknown: np.ndarray | None = None
    ) -> None:
        """Appends scores. All arrays are images x classes. NaN counts as a probability of 0.

        Args:
            unknown: marks the unknown labels. Either every call gives it, or none does.
        """
        if self.problem:
            return
        rows = np.ascontiguousarray(np.fmax(rows, -np.inf), np.float32)
        self._count, self._width = self._count + len(rows), rows.shape[1]
        if truth is not None:
            self.positives += sort_keys(truth.nonzero()[1], rows[truth]).tobytes()
        if unknown is not None:
            self.num_unknown = self.num_unknown + unknown.sum(0)
            self._unknown += np.packbits(unknown, 1).tobytes()
        if 4 * self._count * self._width > self._max_gb * 1e9:
            return self._discard(
                f"they take more than {self._max_gb:g} GB. Raise dataloader.evaluator.scratch_gb"
            )
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(rows.data)
            self._file.flush()
        except OSError as error:
            self._discard(f"{error.strerror or error}. Set TMPDIR to a folder with room")

    def _discard(self, problem: str) -> None:
        self.problem = problem
        with contextlib.suppress(OSError):
            self._close()

    def read(self, first: int, count: int = 1) -> np.ndarray:
        self._file.seek(4 * self._width * first)
        content = self._file.read(4 * self._width * count)
        return np.frombuffer(content, np.float32).reshape(-1, self._width)

    def blocks(self, at_least: int = 0) -> Iterator[np.ndarray]:
        step = max(max(BLOCK, at_least) // self._width, 1)
        return (self.read(first, step) for first in range(0, self._count, step))

    def blocks_to_rank(self, at_least: int) -> Iterator[np.ndarray]:
        """Yields the `blocks`, with the lowest possible score wherever the label is unknown."""
        first, bits = 0, np.frombuffer(self._unknown, np.uint8).reshape(-1, -(-self._width // 8))
        for block in self.blocks(at_least):
            rows = bits[first : (first := first + len(block))]
            if rows.any():
                block = np.where(np.unpackbits(rows, 1, self._width), np.float32(-np.inf), block)
            yield block


def are_complete(stores: list[ScoreStore], needed_for: str) -> bool:
    """Whether every rank has kept all its scores. If not, it warns. All ranks must call it."""
    problem = max(gather_all(max((store.problem for store in stores), default="")))
    if problem:
        logger.warning(f"No {needed_for}, since the images' scores could not be kept: {problem}.")
    return not problem


def gather_scores(local_store: ScoreStore) -> ScoreStore:
    """Gives rank 0 a store with the rows of all ranks, in rank order. All ranks must call it."""
    if comm.get_world_size() == 1:
        return local_store
    gathered = ScoreStore()
    for rank in range(comm.get_world_size()):
        blocks = local_store.blocks() if rank == comm.get_rank() else ()
        for block in itertools.chain(blocks, itertools.repeat(None)):
            if (received := gather_all(block)[rank]) is None:
                break
            if comm.is_main_process():
                gathered.add(received)
    return gathered
