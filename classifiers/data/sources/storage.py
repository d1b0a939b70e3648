"""Listing and reading by path: the one place that knows what a dataset is kept in.

A zip archive counts as a folder, so `eggs.zip/train/a.jpg` is a path like any other. The layouts
ask only this module, and so read both alike, and a `Mount` of a store as well.
"""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO

from classifiers.data.images import read_file
from classifiers.data.sources.archive import Archive
from classifiers.data.sources.mount import Mount
from classifiers.errors import UserError

_ARCHIVE = re.compile(r"\.zip(?=/|\Z)", re.IGNORECASE)
_encoding: ContextVar[str | None] = ContextVar("encoding", default=None)
_mount: ContextVar[Mount | None] = ContextVar("mount", default=None)


@contextlib.contextmanager
def names_in(encoding: str | None) -> Iterator[None]:
    """The encoding of an archive's names, where they are not UTF-8."""
    token = _encoding.set(encoding)
    try:
        yield
    finally:
        _encoding.reset(token)
        _open_archive.cache_clear()  # its listing takes some 400 bytes a file


@contextlib.contextmanager
def mounted(mount: Mount) -> Iterator[None]:
    token = _mount.set(mount)
    try:
        yield
    finally:
        _mount.reset(token)
        if mount.failure:
            raise mount.failure


def _mount_of(path: str) -> Mount | None:
    return mount if (mount := _mount.get()) and mount.has(path) else None


def archive_file(path: str) -> str | None:
    """The archive that `path` is, or is in."""
    return next(filter(os.path.isfile, (path[: m.end()] for m in _ARCHIVE.finditer(path))), None)


def in_archive(path: str) -> tuple[Archive, str] | None:
    """The archive that `path` is in, and its name there."""
    if not _ARCHIVE.search(path) or not (file := archive_file(path := os.path.normpath(path))):
        return None
    return _open_archive(file, tuple(stamp(file)), _encoding.get()), path[len(file) + 1 :]


@functools.lru_cache(4)
def _open_archive(file: str, version: tuple[int, ...], encoding: str | None) -> Archive:
    return Archive(file, encoding)


def stamp(path: str) -> list[int]:
    """Changes when a file is written or replaced, or a folder gains or loses an entry."""
    try:
        status = os.stat(path)
    except OSError:
        return [0, 0, 0]
    return [max(status.st_mtime_ns, status.st_ctime_ns), status.st_size, status.st_ino]


def is_folder(path: str) -> bool:
    if mount := _mount_of(path):
        return bool((own := mount.find(path)) and own.is_folder)
    return found[1] in found[0].folders if (found := in_archive(path)) else os.path.isdir(path)


def is_file(path: str) -> bool:
    if mount := _mount_of(path):
        return bool((own := mount.find(path)) and not own.is_folder)
    return found[1] in found[0].files if (found := in_archive(path)) else os.path.isfile(path)


def exists(path: str) -> bool:
    """It does not open an archive that is itself the path."""
    return os.path.lexists(path) or is_folder(path) or is_file(path)


def children(folder: str) -> Iterator[tuple[str, bool | None]]:
    """Each name, and whether it is a folder. None for a link, which would cost a call to follow."""
    if mount := _mount_of(folder):
        yield from ((name, own.is_folder) for name, own in mount.children(folder).items())
        return
    if found := in_archive(folder):
        if found[1] not in found[0].folders:
            raise UserError(f"Cannot list {folder}: the archive has no such folder.")
        yield from found[0].folders[found[1]].items()
        return
    try:
        with os.scandir(folder) as listing:
            for entry in listing:
                yield entry.name, None if entry.is_symlink() else entry.is_dir()
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error


def read(path: str) -> bytes:
    """Raises `UnreadableImage`, which is an `OSError`."""
    if mount := _mount_of(path):
        return mount.read(path)
    return found[0].read(found[1]) if (found := in_archive(path)) else read_file(path)


def read_start(path: str, size: int) -> bytes:
    if mount := _mount_of(path):
        return mount.read(path, size)
    if found := in_archive(path):
        return found[0].read(found[1], size)
    with open(path, "rb") as file:
        return file.read(size)


def open_file(path: str) -> IO[bytes]:
    return io.BytesIO(read(path)) if _mount_of(path) or in_archive(path) else open(path, "rb")
