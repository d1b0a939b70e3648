"""Writing files so that a crash leaves the old content or the new, never a mix; and locks."""

import contextlib
import csv
import itertools
import json
import math
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from classifiers.errors import UserError, require

PARTIAL_SUFFIX = ".partial"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_unfinished: set[Path] = set()


@contextlib.contextmanager
def explain_write_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. Files written earlier are whole. "
            "Free some disk space or choose another place."
        ) from error


@contextlib.contextmanager
def atomic_write(path: Path | str, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the name `path`, or that of its link's target, once it is whole on disk."""
    # surrogateescape: a file name that is not UTF-8 is written back as the bytes it was.
    options: dict[str, Any] = dict(mode="w", encoding="utf-8", errors="surrogateescape", newline="")
    options = options if text else dict(mode="wb")
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
        with explain_write_errors(path), open(path, **options) as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    _unfinished.add(partial := target.with_name(f".{target.name}.{os.getpid()}{PARTIAL_SUFFIX}"))
    try:
        with explain_write_errors(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):
                shutil.copymode(target, partial)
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


def partial_files(folder: Path) -> list[Path]:
    """What `atomic_write` left there when its process was killed."""
    return [f for f in folder.glob(f".*{PARTIAL_SUFFIX}") if f.stem.rpartition(".")[2].isdecimal()]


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


def write_text(path: Path | str, text: str) -> None:
    with atomic_write(path, text=True) as file:
        file.write(text)


def write_json(path: Path | str, value: Any) -> None:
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
        rows = csv.DictReader(file, restval="")
        return [{key: cell_text(cell) for key, cell in row.items()} for row in rows]


def cell_text(cell: str) -> str:
    """Without the apostrophe that `write_csv` may have added."""
    return cell.removeprefix("'") if _is_formula(cell) else cell


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)
