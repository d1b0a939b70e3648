"""Writing files so that a crash leaves the old content or the new, never a mix; and locks."""

import abc
import contextlib
import csv
import errno
import fcntl
import hashlib
import io
import itertools
import json
import math
import os
import re
import shutil
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from classifiers.utils.csv_rows import csv_rows
from classifiers.utils.errors import UserError, require

Place = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
_CLOCK_SLACK_SECONDS = 2
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_unfinished: set[Path] = set()


@contextlib.contextmanager
def explain_write_errors(path: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. Files written earlier are whole. "
            "Free some disk space or choose another place."
        ) from error


class GuardedPath(abc.ABC):
    """A path that `atomic_write` consults before it replaces the file. See `outputs.Output`."""

    @abc.abstractmethod
    def __fspath__(self) -> str: ...

    @abc.abstractmethod
    def replace_with(self, partial: Path, sha256: str | None) -> None:
        """Renames the finished file `partial`. `sha256` is its digest, if that is known."""

    def __str__(self) -> str:
        return self.__fspath__()


class _HashingFile(io.FileIO):
    """Hashes what is written, which saves reading a large checkpoint back."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w")
        self._hash, self._num_hashed, self._is_in_order = hashlib.sha256(), 0, True

    def write(self, data: Any) -> int:
        self._is_in_order &= self.tell() == self._num_hashed
        count = super().write(data)
        self._hash.update(memoryview(data).cast("B")[:count])
        self._num_hashed += count
        return count

    def sha256(self) -> str | None:
        """None if the writer went back in the file, or wrote straight to its descriptor."""
        is_whole = self._is_in_order and self._num_hashed == os.fstat(self.fileno()).st_size
        return self._hash.hexdigest() if is_whole else None


def is_stream(path: Place) -> bool:
    """Whether it is a pipe, a device, or a descriptor that the shell may have sent to a file."""
    is_descriptor = os.path.abspath(path).startswith(_DESCRIPTORS)
    return is_descriptor or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def atomic_write(path: Place, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the name `path`, or that of its link's target, once it is whole on disk."""
    # surrogateescape: a file name that is not UTF-8 is written back as the bytes it was.
    encoding: dict[str, Any] = dict(encoding="utf-8", errors="surrogateescape", newline="")
    if is_stream(path):
        options = dict(mode="a", **encoding) if text else dict(mode="ab")
        with explain_write_errors(path), open(path, **options) as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    if not isinstance(path, GuardedPath):  # for those it was done once, for a whole folder
        remove_partial_files(target.parent, {target.name})
    _unfinished.add(partial := target.with_name(f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}"))
    try:
        with explain_write_errors(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            raw = (
                _HashingFile(partial) if isinstance(path, GuardedPath) else io.FileIO(partial, "w")
            )
            buffered = io.BufferedWriter(raw)
            with io.TextIOWrapper(buffered, **encoding) if text else buffered as file:
                with contextlib.suppress(OSError):  # shows other machines that it is in use
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield file
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(OSError):
                    shutil.copymode(target, partial)
                if isinstance(path, GuardedPath) and isinstance(raw, _HashingFile):
                    path.replace_with(partial, raw.sha256())
                else:
                    os.replace(partial, target)
            sync_folder(target.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
        _unfinished.discard(partial)


def abandon_writes() -> None:
    """For a process that is about to end without unwinding."""
    for partial in list(_unfinished):
        with contextlib.suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path, names: Container[str] | None = None) -> None:
    """Removes what killed processes left of their writes to `names` in `folder`, or to any file."""
    for partial in Path(os.path.realpath(folder)).glob(f".*{PARTIAL_SUFFIX}"):
        name, _, pid = partial.stem[1:].rpartition(".")
        if not pid.isdecimal() or (names is not None and name not in names):
            continue
        with contextlib.suppress(OSError):
            if partial.is_file() and not _is_being_written(partial, int(pid)):
                partial.unlink()


def _is_being_written(partial: Path, pid: int) -> bool:
    import psutil  # not at the top, since `--help` works with nothing installed

    if partial in _unfinished:
        return True
    with contextlib.suppress(psutil.Error, OverflowError):
        writer = psutil.Process(pid)
        # A process that started after the last write has only been given the same number.
        is_old_enough = writer.create_time() <= partial.stat().st_mtime + _CLOCK_SLACK_SECONDS
        if pid != os.getpid() and is_old_enough and writer.status() != psutil.STATUS_ZOMBIE:
            return True
    with open(partial, "rb") as file:  # the writer may be in another container, or machine
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


@contextlib.contextmanager
def locked(path: Path, timeout: float | None = None, if_busy: str = "") -> Iterator[bool]:
    """Keeps other processes out, or raises `if_busy`. Yields False where there are no locks.

    The lock dies with its process, and forked workers do not inherit it, as they would `flock`'s.
    Open `path` nowhere else: closing any descriptor of it drops the lock.
    """
    import fasteners  # not at the top, since `--help` works with nothing installed

    lock = fasteners.InterProcessLock(path)
    try:
        with contextlib.suppress(threading.ThreadError):  # a file system without locks
            require(lock.acquire(timeout=timeout), if_busy)
        yield lock.acquired
    finally:
        if lock.lockfile:  # open even after a failed attempt
            lock.lockfile.close()


def sync_folder(folder: Path) -> None:
    """Makes a rename in `folder` survive a power cut, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Place, text: str) -> None:
    with atomic_write(path, text=True) as file:
        file.write(text)


def write_json(path: Place, value: Any) -> None:
    with atomic_write(path, text=True) as file:
        json.dump(_strict(value), file, indent=1)
        file.write("\n")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_csv(file: IO[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    writer = csv.writer(file)
    for row in itertools.chain([header], rows):
        writer.writerow([f"'{cell}" if _is_formula(cell) else cell for cell in row])


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows that `write_csv` was given, as text."""
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        rows = (cells for _, cells in csv_rows(enumerate(file, 1), ",", is_strict=True) if cells)
        try:
            titles = next(rows, [])
            return [dict(zip(titles, map(cell_text, row + [""] * len(titles)))) for row in rows]
        except csv.Error as error:
            raise UserError(f"{path} is not a CSV file: {error}.") from error


def cell_text(cell: str) -> str:
    """Without the apostrophe that `write_csv` may have added."""
    return cell.removeprefix("'") if _is_formula(cell) else cell


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)
