"""Lists and reads a zip archive in place.

`zipfile` makes the listing. Its reads share one lock, so the files are read here with `pread`.
"""

import contextlib
import io
import os
import posixpath
import re
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from classifiers.data import limits
from classifiers.data.images.large_files import admit_large_file
from classifiers.data.index.ambiguity import Ambiguous
from classifiers.data.index.encodings import ZIP_ENCODINGS
from classifiers.runtime.images import memory
from classifiers.runtime.images.general import SIGNATURE_BYTES
from classifiers.utils.errors import UnreadableImage, UserError, require

MISSING = (-1, 0, 0, 0)
Entry = Sequence[int]  # where its header is, its size in the archive, its own size, its CRC-32
OWN_SIZE, CRC = 2, 3
_HEADER = struct.Struct("<4s4xH16xHH")  # a mark, the method, the lengths of two fields that follow
_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
_FOR_THE_START = 4096  # bytes that hold the first few of any file
_BLOCK = 1 << 20
_USUAL_ENCODING = "cp437"
_ZIP_SUFFIX = re.compile(r"\.zip(?=/|\Z)", re.IGNORECASE)


def archive_file(path: str) -> str | None:
    """The zip file that `path` names or leads into, if there is one."""
    candidates = (path[: match.end()] for match in _ZIP_SUFFIX.finditer(path))
    return next(filter(os.path.isfile, candidates), None)


class Archive:
    """The listing of a zip file. Names are as unpacking would leave them, and "" is the top.

    The attribute `folders` has the names in each folder, and whether each is a folder itself.
    Names that are not marked as UTF-8 are decoded with `encoding`. Without it, they are UTF-8 where
    they can be, and otherwise in the format's default, which `is_unicode` records.
    """

    def __init__(self, file: str, encoding: str | None = None) -> None:
        self.file, self.encoding = file, encoding
        self.has_unmarked_names, self.is_unicode = False, True
        self.files: dict[str, Entry] = {}
        self.folders: dict[str, dict[str, bool]] = {"": {}}
        members = _members(file)
        while members:  # which frees them as it goes. Of two with one name, the later counts
            member = members.pop()
            if name := self._name(member):
                is_folder = member.filename.endswith(("/", "\\"))
                check_member_name(file, name, is_folder)
                self._add(name, is_folder)
                if not is_folder and name not in self.files:
                    self.files[name] = self._entry(member, name)
        self._reader = EntryReader(file)

    def _name(self, member: zipfile.ZipInfo) -> str:
        name = member.filename
        # macOS and Linux write UTF-8 without saying so.
        if not (name.isascii() or member.flag_bits & _IS_UTF8) and name == member.orig_filename:
            raw = name.encode(_USUAL_ENCODING)
            self.has_unmarked_names = True
            try:
                name = raw.decode(self.encoding or "utf-8")
            except UnicodeError as error:
                if self.encoding:
                    raise Ambiguous(
                        f"The names in {self.file} are not in {self.encoding}: {error}.",
                        [{"zip_encoding": each} for each in ("utf-8", *ZIP_ENCODINGS)],
                    ) from error
                self.is_unicode = False
        return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")

    def _add(self, name: str, is_folder: bool) -> None:
        if is_folder:
            self.folders.setdefault(name, {})
        while name:
            folder, _, last_part = name.rpartition("/")
            is_listed = last_part in (listing := self.folders.setdefault(folder, {}))
            listing[last_part] = is_folder
            name, is_folder = "" if is_listed else folder, True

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

    def open(self, name: str) -> IO[bytes]:
        """A stream that inflates the file as it is read. It cannot seek."""
        return io.BufferedReader(_BlockStream(self._reader.blocks(self.files.get(name, MISSING))))


def check_member_name(file: str, name: str, is_folder: bool = False) -> None:
    """Refuses a name in a zip or tar `file` that is nested too deeply, or is too long."""
    limits.check_depth(file, name if is_folder else name.rpartition("/")[0])
    subject, advice = f"A path in {file}", "Give the files shorter names."
    limits.check_limit(len(name), limits.MAX_PATH_LENGTH, subject, "characters", advice)


class _BlockStream(io.RawIOBase):
    """Presents a series of non-empty blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._unread = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self._unread or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(unread))
        buffer[:count], self._unread = unread[:count], unread[count:]
        return count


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
    """Reads the files of a zip archive by their offsets. Any number of threads may read at once."""

    def __init__(self, file: str) -> None:
        try:
            self.file, self.descriptor = file, os.open(file, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from error
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, entry: Entry, limit: int | None = None) -> bytes:
        """All of an image, checked; or up to `limit` of the first few bytes of any file."""
        _, stored, size, checksum = entry
        if limit is None and max(size, stored) > memory.ALLOWANCE:
            return self._read_large_image(entry)
        with self._opening(entry) as (start, is_deflated):
            wanted = stored if limit is None else min(stored, _FOR_THE_START)
            data = os.pread(self.descriptor, wanted, start)
            if is_deflated:  # never to more than it declares
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limit or size + 1)
            if limit is None and (len(data), zlib.crc32(data)) != (size, checksum):
                raise ValueError("wrong checksum")
        return data[:limit]

    def _read_large_image(self, entry: Entry) -> bytes:
        _, stored, size, _ = entry
        if size > min(limits.MAX_INFLATION * stored, limits.MAX_MEMBER_BYTES):
            raise UnreadableImage(
                f"it would inflate from {stored:,} to {size:,} bytes, over the limit of "
                f"{limits.MAX_INFLATION} times its size or {limits.MAX_MEMBER_BYTES:,} bytes"
            )
        admit_large_file(
            self.read(entry, SIGNATURE_BYTES), max(size, stored), limits.MAX_MEMBER_BYTES
        )
        content = io.BytesIO()  # which hands over its bytes without a second copy
        content.writelines(self.blocks(entry))
        return content.getvalue()

    def blocks(self, entry: Entry) -> Iterator[bytes]:
        """A file's content, a megabyte at a time. Its checksum is tested at the end."""
        _, stored, size, checksum = entry
        inflater, length, crc = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0
        with self._opening(entry) as (start, is_deflated):
            for position in range(start, start + stored, _BLOCK):
                data = os.pread(self.descriptor, min(_BLOCK, start + stored - position), position)
                if not data or inflater.eof:
                    break
                while block := inflater.decompress(data, _BLOCK) if is_deflated else data:
                    length, crc = length + len(block), zlib.crc32(block, crc)
                    if length > size:
                        raise ValueError("larger than its header says")
                    yield block
                    data = inflater.unconsumed_tail
            if (length, crc) != (size, checksum):
                raise ValueError("wrong checksum")

    @contextlib.contextmanager
    def _opening(self, entry: Entry) -> Iterator[tuple[int, bool]]:
        """Yields the offset of the content and whether it is deflated. Damage becomes
        `UnreadableImage`.
        """
        if (offset := entry[0]) < 0:
            raise UnreadableImage("No such file in the archive")
        try:
            mark, method, *lengths = _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, offset))
            if mark != b"PK\3\4":
                raise ValueError("no header")
            yield offset + _HEADER.size + sum(lengths), bool(method)
        except (OSError, ValueError, OverflowError, struct.error, zlib.error) as error:
            raise UnreadableImage(f"damaged in {self.file} ({error})") from error
