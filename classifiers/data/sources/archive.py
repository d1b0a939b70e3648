"""A zip archive, read in place. `zipfile` lists it, but its reads take turns, so they are ours."""

import os
import posixpath
import struct
import weakref
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from classifiers.data.images import budget
from classifiers.data.images.general import MAX_PIXELS, has_image_signature
from classifiers.data.sources.source import (
    CHECKSUM,
    DESCRIPTOR,
    INFLATED,
    OFFSET,
    SIZE,
    Places,
    place_table,
)
from classifiers.errors import UnreadableImage, UserError, require

MAX_BYTES = 4 * MAX_PIXELS  # of one file
MISSING = (-1, 0, 0, 0)
Entry = Sequence[int]  # where its header is, its size in the archive, its own size, its CRC-32
OWN_SIZE, CRC = 2, 3
_HEADER = struct.Struct("<4s4xH16xHH")  # a mark, the method, the lengths of two fields that follow
_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
_FOR_THE_START = 4096  # bytes that hold the first few of any file
_USUAL_ENCODING = "cp437"


class Archive:
    """Names are as unpacking would leave them, and "" is the top.

    Attributes:
        folders: the names in each, with whether they are folders.
        doubtful_name: one that is not UTF-8, and is read in the `encoding`.
    """

    def __init__(self, file: str, encoding: str | None = None) -> None:
        self.file, self.encoding, self.doubtful_name = file, encoding, ""
        self.files: dict[str, Entry] = {}
        self.folders: dict[str, dict[str, bool]] = {"": {}}
        members = _members(file)
        while members:  # which frees them as it goes. Of two with one name, the later counts
            member = members.pop()
            if name := self._name(member):
                self._add(name, is_folder := member.filename.endswith(("/", "\\")))
                if not is_folder and name not in self.files:
                    self.files[name] = self._entry(member, name)
        self._reader = EntryReader(file)

    def _name(self, member: zipfile.ZipInfo) -> str:
        name = member.filename
        # macOS and Linux write UTF-8 without saying so.
        if not (name.isascii() or member.flag_bits & _IS_UTF8) and name == member.orig_filename:
            raw = name.encode(_USUAL_ENCODING)
            try:
                name = raw.decode()
            except UnicodeError:
                name = raw.decode(self.encoding or _USUAL_ENCODING, "surrogateescape")
                self.doubtful_name = name
        return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")

    def _add(self, name: str, is_folder: bool) -> None:
        if is_folder:
            self.folders.setdefault(name, {})
        while name:
            folder, _, own = name.rpartition("/")
            is_known = own in (listing := self.folders.setdefault(folder, {}))
            listing[own] = is_folder
            name, is_folder = "" if is_known else folder, True

    def _entry(self, member: zipfile.ZipInfo, name: str) -> Entry:
        require(
            not member.flag_bits & _IS_ENCRYPTED,
            f"{self.file} is encrypted ({name}). Unpack it with its password, and give the folder.",
        )
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UserError(
                f"{self.file} compresses {name} by method {member.compress_type}, and only deflate "
                "is read in place. Unpack it, and give the folder."
            )
        entry = member.header_offset, member.compress_size, member.file_size, member.CRC
        require(0 <= min(entry) <= max(entry) < 2**63, _damaged(self.file, "a part is missing"))
        return entry

    def read(self, name: str, limit: int | None = None) -> bytes:
        return self._reader.read(self.files.get(name, MISSING), limit)


def _members(file: str) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            archive.NameToInfo.clear()
            return archive.infolist()
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
        raise UserError(_damaged(file, str(error))) from error


def _damaged(file: str, cause: str) -> str:
    return f"{file} is cut short, damaged or no zip archive ({cause}). Download or copy it again."


class EntryReader:
    """Any number of threads may read at once."""

    def __init__(self, file: str) -> None:
        try:
            self.file, self.descriptor = file, os.open(file, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, entry: Entry, limit: int | None = None) -> bytes:
        """All of it, checked; or up to `limit` of its first few bytes."""
        offset, stored, size, checksum = entry
        if offset < 0:
            raise UnreadableImage("No such file in the archive")
        if limit is None and max(size, stored) > budget.ALLOWANCE:
            if max(size, stored) > MAX_BYTES:
                raise UnreadableImage(
                    f"it would inflate to {size:,} bytes, over the limit of {MAX_BYTES:,}"
                )
            budget.claim(budget.TOTAL)
        try:
            mark, method, *lengths = _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, offset))
            if mark != b"PK\3\4":
                raise ValueError("no header")
            wanted = stored if limit is None else min(stored, _FOR_THE_START)
            data = os.pread(self.descriptor, wanted, offset + _HEADER.size + sum(lengths))
            if method:  # never to more than it declares
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limit or size + 1)
            if limit is None and (len(data), zlib.crc32(data)) != (size, checksum):
                raise ValueError("wrong checksum")
        except (OSError, ValueError, OverflowError, struct.error, zlib.error) as error:
            raise UnreadableImage(f"damaged in {self.file} ({error})") from error
        return data[:limit]


class ArchiveReader:
    """A catalog's images, by their `entries`. It needs no listing of the archive."""

    def __init__(self, file: str, entries: np.ndarray) -> None:
        self._reader, self._entries = EntryReader(file), entries
        # The native pass tests an image's checksum the first time that this process reads it.
        self._trusted = np.zeros(len(entries), bool)

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray]]:
        return ArchiveReader, (self._reader.file, self._entries)

    def size(self, row: int) -> int:
        return int(self._entries[row, OWN_SIZE])

    def read(self, row: int) -> bytes:
        entry = self._entries[row].tolist()
        is_large = budget.ALLOWANCE < entry[OWN_SIZE] <= MAX_BYTES
        if is_large and not has_image_signature(self._reader.read(entry, 64)):
            raise UnreadableImage("not an image")
        return self._reader.read(entry)

    def locate(self, rows: np.ndarray) -> Places:
        table = place_table(rows, rows)
        table[:, DESCRIPTOR] = self._reader.descriptor
        table[:, [OFFSET, SIZE, INFLATED, CHECKSUM]] = self._entries[rows]
        table[self._trusted[rows], CHECKSUM] = -1
        return Places(table, b"", b"", lambda intact: self._trusted.put(rows[intact], True))
