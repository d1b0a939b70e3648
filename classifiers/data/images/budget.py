"""The memory that all workers share for decoding large images.

A worker runs each image through `within_budget`. What is about to take much memory calls `claim`,
which waits for room, and the room is the worker's until it has finished with that image.

The budget is in shares, each a locked byte of one file. So forked workers draw on the same budget,
and one that is killed gives its shares back. Only the worker at the gate waits while it holds
shares, and it waits only for workers that wait for nothing: there can be no deadlock.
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

T = TypeVar("T")
TOTAL = 2_000_000_000  # bytes. An image that needs more takes all of it, and so is decoded alone
ALLOWANCE = 128_000_000  # what each worker may use without asking
# The most that a decoded pixel comes to: as RGB, upright, as Pillow's image, and encoded again.
BYTES_PER_PIXEL = 13
_SHARES = 64
_GATE = _SHARES  # the byte after the shares


class _Worker(threading.local):
    shares: list[int] | None = None  # None outside `within_budget`


def within_budget(work: Callable[[int], T], index: int) -> T:
    """`work(index)`, which must keep no large picture and wait for no other worker."""
    if _worker.shares is not None:
        return work(index)
    shares = _worker.shares = []
    try:
        return work(index)
    finally:
        _worker.shares = None
        if shares:
            _give_back(shares)


def claim(size: int) -> None:
    """Waits until this worker may use `size` bytes in all. Outside `within_budget`, never waits."""
    if size <= ALLOWANCE or (shares := _worker.shares) is None:
        return
    count = min(-(-size * _SHARES // TOTAL), _SHARES)
    if count <= len(shares):
        return
    _give_back(shares)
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


def _give_back(shares: list[int]) -> None:
    while shares:
        _lock(share := shares.pop(), fcntl.LOCK_UN)
        _taken.discard(share)


def _lock(byte: int, operation: int) -> bool:
    """False if another process has it. Where there are no locks, each has a budget of its own."""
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


def _start_afresh() -> None:
    """A forked process inherits the file, but none of its locks."""
    global _worker, _gate, _taken
    _worker, _gate, _taken = _Worker(), threading.Lock(), set()


# The file's locks keep out other processes, but not this one's threads.
_worker, _gate, _taken = _Worker(), threading.Lock(), set[int]()
os.register_at_fork(before=_file, after_in_child=_start_afresh)
