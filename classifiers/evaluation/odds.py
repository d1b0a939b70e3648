"""Every class's score for every image, kept out of memory.

A score is the log-odds of a class's probability. It orders images as the probability does, but does
not round to 0 or 1, and so makes no false ties.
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
import torch
from detectron2.utils import comm

from classifiers.device.distributed import gather_all

logger = logging.getLogger(__name__)
BLOCK = 2**20  # scores that are worked on at a time
_BYTES_IN_MEMORY = 2**24


def softmax_odds(logits: torch.Tensor) -> torch.Tensor:
    """Each logit, less the logsumexp of the others. In float64, so that equal odds round alike."""
    wide = logits.to(torch.float64, copy=True)
    highest, top = wide.max(1, keepdim=True)
    others = wide.sub_(highest).exp().scatter_(1, top, 0)
    rest = others.sum(1, keepdim=True)
    wide -= others.neg_().add_(1 + rest).scatter_(1, top, rest).log_()
    return wide.float()


def keys_of(classes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Integers that sort by class, and within it by float32 score."""
    bits = (scores + np.float32(0)).view(np.int32).astype(np.int64)  # -0 + 0 is 0
    return (classes.astype(np.int64) << 32) + (bits ^ ((bits >> 31) & 0x7FFFFFFF)) + 2**31


class Odds:
    """The rows of one process, in a temporary file that has no name and goes with this object.

    Attributes:
        positives: `keys_of` the scores that images have for their own labels, as int64.
        problem: why the rows were given up, if they were.
    """

    def __init__(self, max_gb: float = math.inf) -> None:
        self.positives = bytearray()
        self.problem, self._max_gb, self._count, self._width = "", max_gb, 0, 1
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)

    def add(self, rows: np.ndarray, truth: np.ndarray | None = None) -> None:
        """Both are images x classes. NaN counts as a probability of 0."""
        if self.problem:
            return
        rows = np.ascontiguousarray(np.fmax(rows, -np.inf), np.float32)
        self._count, self._width = self._count + len(rows), rows.shape[1]
        if truth is not None:
            self.positives += keys_of(truth.nonzero()[1], rows[truth]).tobytes()
        if 4 * self._count * self._width > self._max_gb * 1e9:
            return self._give_up(
                f"they take more than {self._max_gb:g} GB. Raise dataloader.evaluator.scratch_gb"
            )
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(rows.data)
            self._file.flush()
        except OSError as error:
            self._give_up(f"{error.strerror or error}. Set TMPDIR to a folder with room")

    def _give_up(self, problem: str) -> None:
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


def are_whole(odds: list[Odds], lost: str) -> bool:
    """All ranks must call it. If not, it warns that there will be no `lost`."""
    problem = max(gather_all(max((part.problem for part in odds), default="")))
    if problem:
        logger.warning(f"No {lost}, since the images' scores could not be kept: {problem}.")
    return not problem


def collect(own: Odds) -> Odds:
    """On rank 0, the rows of all ranks, in rank order. All ranks must call it."""
    if comm.get_world_size() == 1:
        return own
    whole = Odds()
    for rank in range(comm.get_world_size()):
        blocks = own.blocks() if rank == comm.get_rank() else ()
        for block in itertools.chain(blocks, itertools.repeat(None)):
            if (sent := gather_all(block)[rank]) is None:
                break
            if comm.is_main_process():
                whole.add(sent)
    return whole
