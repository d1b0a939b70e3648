"""Limits the memory that all workers together use for decoding large images.

A worker processes each image inside `within_budget`. Code that is about to allocate much memory
calls `memory.claim`, which waits until enough of the budget is free. The worker keeps what it
claimed until it has finished with that image.

The budget is divided into shares, and holding a share means locking one byte of a temporary file.
Forked workers therefore draw on the same budget, and a worker that is killed releases its shares.

A further lock, the gate, lets one worker at a time collect shares. Only that worker waits while it
holds shares, and the workers that it waits for are not waiting themselves, so there can be no
deadlock.
"""

import contextlib
import errno
import fcntl
import functools
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from classifiers.runtime.images import memory

T = TypeVar("T")
# The budget in bytes. An image that needs more takes all of it, and so is decoded alone.
TOTAL = 2_000_000_000
_SHARES = 64
_GATE = _SHARES  # the byte after the shares


def within_budget(work: Callable[[int], T], index: int) -> T:
    """Returns `work(index)`, and then releases the memory that it claimed.

    `work` must not keep a large picture after it returns, and must not wait for another worker.
    """
    if memory.worker.wait_for:
        return work(index)
    shares: list[int] = []
    memory.worker.wait_for = functools.partial(_collect, shares)
    try:
        return work(index)
    finally:
        memory.worker.wait_for = None
        if shares:
            _release(shares)


def _collect(shares: list[int], size: int) -> None:
    """Waits until a worker's `shares` cover `size` bytes."""
    count = min(-(-size * _SHARES // TOTAL), _SHARES)
    if count <= len(shares):
        return
    _release(shares)
    with _gate:
        _lock(_GATE, fcntl.LOCK_EX)
        try:
            while not _take(shares, count):
                time.sleep(0.005)
        finally:
            _lock(_GATE, fcntl.LOCK_UN)


def _take(shares: list[int], count: int) -> bool:
    """Adds free shares to `shares`. Returns whether there are `count` of them now."""
    for share in range(_SHARES):
        if len(shares) == count:
            break
        if share not in _taken and _lock(share, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shares.append(share)
            _taken.add(share)
    return len(shares) == count


def _release(shares: list[int]) -> None:
    while shares:
        _lock(share := shares.pop(), fcntl.LOCK_UN)
        _taken.discard(share)


def _lock(byte: int, operation: int) -> bool:
    """Locks or unlocks one byte of the file. Returns False if another process holds it.

    On a file system without locks it returns True, so each process has a separate budget.
    """
    try:
        fcntl.lockf(_file(), operation, 1, byte)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@functools.cache
def _file() -> int:
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
    return os.open(os.devnull, os.O_RDONLY)  # which takes no locks


def _reset_after_fork() -> None:
    """A forked process inherits the file, but none of its locks."""
    global _gate, _taken
    memory.worker.wait_for, _gate, _taken = None, threading.Lock(), set()


# The file's locks keep out other processes, but not this one's threads.
_gate, _taken = threading.Lock(), set[int]()
os.register_at_fork(before=_file, after_in_child=_reset_after_fork)
