"""The record of the files that were written into a folder, with their digests.

It is a hidden file in that folder, so it moves with it. Each line is an `Entry` as JSON, and lines
are only appended, under a lock. A file is announced by a pending entry before it takes its name,
and confirmed afterwards, so the record is true wherever a process is killed.

The record is not trusted. A line that cannot be read is skipped, which at worst protects a file
from being replaced. The names in the record are only looked up, and never opened.
"""

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from classifiers.utils.files import atomic_write

logger = logging.getLogger(__name__)
RECORD_NAME = ".classifiers_outputs"
_MAX_LINE_BYTES = 4096
_SPARE_LINES = 200  # outdated lines that may pile up before the record is rewritten
_LARGE_FILE_BYTES = 1 << 24  # A file this large is not hashed again if its stamp is unchanged.


@dataclass(frozen=True)
class Entry:
    """What was written under one name.

    Attributes:
        kind: what the file is, since one command must not replace another's result. An entry
            with no kind removes the name from the record.
        stamp: the file's inode and times, which any edit changes.
        label: whatever the writer wants to know about the content later.
        is_growing: the file is being appended to, so the digest is of its first `size` bytes.
        is_pending: the file was about to take the name, so earlier entries may still hold.
    """

    name: str = ""
    kind: str = ""
    size: int = 0
    sha256: str = ""
    stamp: str = ""
    label: str = ""
    is_growing: bool = False
    is_pending: bool = False

    def matches(self, path: Path) -> bool:
        """Whether `path` has the content that this entry describes."""
        try:
            status = path.stat()
            has_size = status.st_size == self.size or (
                self.is_growing and status.st_size > self.size
            )
            if not (has_size and stat.S_ISREG(status.st_mode)):
                return False
            is_untouched = self.size >= _LARGE_FILE_BYTES and self.stamp == _stamp(status)
            return is_untouched or self.sha256 == _digest(path, self.size)
        except OSError:
            return False

    def to_line(self) -> bytes:
        """Returns the entry as JSON after a newline, in case the previous line was cut off."""
        return b"\n" + json.dumps({key: item for key, item in vars(self).items() if item}).encode()


def _parse(line: bytes) -> Entry | None:
    # Not `validation.parse_json`, since `doctor --json` has to work with nothing installed.
    try:
        entry = Entry(**json.loads(line))
    except (ValueError, TypeError, RecursionError):
        return None
    is_typed = all(type(getattr(entry, f.name)) is f.type for f in dataclasses.fields(entry))
    return entry if is_typed and entry.size >= 0 else None


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(path: Path, size: int) -> str:
    """Returns the SHA-256 of the file's first `size` bytes."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(min(size - file.tell(), 1 << 20)):
            digest.update(block)
    return digest.hexdigest()


class Record:
    """One folder's record, including what other processes add. Methods take a file's name."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / RECORD_NAME
        self._entries: dict[str, list[Entry]] = {}
        self._inode = self._offset = self._num_lines = 0
        self._locked_file: IO[bytes] | None = None

    def entries(self, name: str) -> list[Entry]:
        """Returns the entries for `name`, newest first. Only an interrupted write leaves two."""
        with contextlib.suppress(OSError), self._open(os.O_RDONLY) as file:
            self._read_new_lines(file)
        return self._entries.get(name, [])

    def matching(self, name: str) -> Entry | None:
        """The entry for the file, if we wrote it here and it is unchanged."""
        return next(
            (entry for entry in self.entries(name) if entry.matches(self.folder / name)), None
        )

    def replace(
        self, source: Path, name: str, kind: str, sha256: str | None = None, label: str = ""
    ) -> None:
        """Renames `source` to `name`, and records it. Call it within `locked`."""
        size = source.stat().st_size
        entry = Entry(name, kind, size, sha256 or _digest(source, size), label=label)
        self._append(dataclasses.replace(entry, is_pending=True), sync=True)
        os.replace(source, self.folder / name)
        with contextlib.suppress(OSError):  # the pending entry is enough
            self._append(dataclasses.replace(entry, stamp=_stamp((self.folder / name).stat())))

    def add(self, name: str, kind: str, is_growing: bool = False) -> None:
        """Records a file as it is now. This is for those that are appended to, such as logs."""
        if (path := self.folder / name).is_file():
            size = path.stat().st_size
            with self.locked():
                self._append(Entry(name, kind, size, _digest(path, size), is_growing=is_growing))

    def forget(self, name: str) -> None:
        if self.entries(name):
            with self.locked():
                self._append(Entry(name))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out of the record, for the moment that a rename takes."""
        if self._locked_file:
            yield
            return
        try:
            self._locked_file = file = self._open_locked()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            logger.warning(
                f"{self.path} cannot be written ({error.strerror}), so this file will not be "
                "replaced or deleted later. Remove that record to start a new one."
            )
            yield
            return
        try:
            yield
            with contextlib.suppress(OSError, ValueError):  # a long record is still a true one
                self._shorten(file)
        finally:
            self._locked_file = None
            with file, contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked worker may share the descriptor

    def _open(self, flags: int) -> IO[bytes]:
        """Opens the record, but refuses a symbolic link, a pipe or a device."""
        descriptor = os.open(self.path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "it is not a file")
        return open(descriptor, "rb")

    def _take_over(self) -> None:
        """Replaces the record by a copy if it is read-only, another user's, or hard-linked.

        Whoever may replace the folder's files may replace their record too.
        """
        with contextlib.suppress(OSError):
            is_shared = self.path.lstat().st_nlink > 1
            if is_shared or not os.access(self.path, os.W_OK):
                with self._open(os.O_RDONLY) as old, atomic_write(self.path) as new:
                    shutil.copyfileobj(old, new)
                self.path.chmod(self.path.stat().st_mode | stat.S_IWUSR)

    def _open_locked(self) -> IO[bytes]:
        self._take_over()
        while True:
            file = self._open(os.O_RDWR | os.O_CREAT | os.O_APPEND)
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                    return file
            file.close()  # it was rewritten while we waited

    def _append(self, entry: Entry, sync: bool = False) -> None:
        if self._locked_file:
            line, descriptor = entry.to_line(), self._locked_file.fileno()
            while line:
                line = line[os.write(descriptor, line) :]
            if sync:
                os.fsync(descriptor)

    def _read_new_lines(self, file: IO[bytes]) -> None:
        status = os.fstat(file.fileno())
        if status.st_ino != self._inode or status.st_size < self._offset:
            self._entries, self._inode, self._offset, self._num_lines = {}, status.st_ino, 0, 0
        file.seek(self._offset)
        while line := file.readline(_MAX_LINE_BYTES):
            if entry := _parse(line):
                self._offset = file.tell()  # a last line that is half written is read again
                earlier = self._entries.pop(entry.name, []) if entry.is_pending else []
                self._entries[entry.name] = [entry, *earlier[:8]] if entry.kind else []
            self._num_lines += bool(line.strip())

    def _shorten(self, file: IO[bytes]) -> None:
        """Rewrites the record without its outdated lines, once they are most of it."""
        self._read_new_lines(file)
        if self._num_lines > 3 * len(self._entries) + _SPARE_LINES:
            present = set(os.listdir(self.folder))
            with atomic_write(self.path) as shorter:
                for name in self._entries.keys() & present:
                    shorter.writelines(entry.to_line() for entry in reversed(self._entries[name]))
            self._inode = 0


def record_of(path: Path) -> tuple[Record, str]:
    """Returns the record of a file's folder, and the file's name. Links are followed."""
    target = Path(os.path.realpath(path))
    return Record(target.parent), target.name


def entry_of(path: Path) -> Entry | None:
    """What was last written at `path`, whether or not the file has changed since."""
    record, name = record_of(path)
    return next(iter(record.entries(name)), None)


def is_ours(path: Path, kind: str) -> bool:
    """Whether we wrote a file of that kind at `path`, and it is unchanged."""
    record, name = record_of(path)
    entry = record.matching(name)
    return entry is not None and entry.kind == kind
