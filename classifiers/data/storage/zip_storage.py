"""A zip archive, presented as a folder without being unpacked."""

import dataclasses
import functools
import os
import re
import weakref
from collections.abc import Iterator
from typing import IO, Self

import numpy as np

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import ImageReader
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.storage.places import (
    CHECKSUM,
    DESCRIPTOR,
    INFLATED,
    OFFSET,
    SIZE,
    Places,
    place_table,
)
from classifiers.data.storage.stamps import stamp
from classifiers.data.storage.zip_archive import (
    MISSING,
    OWN_SIZE,
    Archive,
    EntryReader,
    archive_file,
)
from classifiers.utils.errors import UserError

_TEXT_FILE = re.compile(r"\.(csv|tsv|txt|lst|list|jsonl?|ndjson)\Z", re.IGNORECASE)
# A listing takes some 400 bytes a file, so it is shared, and freed with its last user.
_listings: weakref.WeakValueDictionary[tuple, Archive] = weakref.WeakValueDictionary()


class ZipStorage(FolderStorage):
    """The files in the archive `file`. A path outside it is that of an ordinary file."""

    def __init__(self, file: str, options: ReadOptions | None = None) -> None:
        self.file, self._options = file, options or ReadOptions()

    @classmethod
    def at_path(cls, path: str, options: ReadOptions) -> Self | None:
        return cls(file, options) if (file := archive_file(os.path.normpath(path))) else None

    @classmethod
    def of_catalog(cls, catalog: Catalog) -> Self | None:
        return cls(catalog.archive) if catalog.archive else None

    def _listing(self, encoding: str | None) -> Archive:
        key = (self.file, encoding, *stamp(self.file))
        return _listings.get(key) or _listings.setdefault(key, Archive(self.file, encoding))

    @functools.cached_property
    def _first_listing(self) -> Archive:
        return self._listing(self._options.zip_encoding)

    @functools.cached_property
    def _archive(self) -> Archive:
        """Listed on first use, since reading a cached catalog's images needs no listing.

        The key `encoding` is that of a table, and also of names that are not Unicode.
        """
        if self._options.encoding and self.has_undecoded_names():
            return self._listing(self._options.encoding)
        return self._first_listing

    def _name(self, path: str) -> str | None:
        """The name of `path` in the archive, or None if it lies outside."""
        path = os.path.normpath(path)
        return path[len(self.file) + 1 :] if f"{path}/".startswith(f"{self.file}/") else None

    def is_folder(self, path: str) -> bool:
        if (name := self._name(path)) is None:
            return super().is_folder(path)
        return name in self._archive.folders

    def is_file(self, path: str) -> bool:
        if (name := self._name(path)) is None:
            return super().is_file(path)
        return name in self._archive.files

    def children(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        if (name := self._name(folder)) is None:
            return super().children(folder)
        if name not in self._archive.folders:
            raise UserError(f"Cannot list {folder}: the archive has no such folder.")
        return iter(self._archive.folders[name].items())

    def file_size(self, path: str) -> int:
        if (name := self._name(path)) is None:
            return super().file_size(path)
        return self._archive.files.get(name, MISSING)[OWN_SIZE]

    def read(self, path: str) -> bytes:
        if (name := self._name(path)) is None:
            return super().read(path)
        return self._archive.read(name)

    def read_start(self, path: str, size: int) -> bytes:
        if (name := self._name(path)) is None:
            return super().read_start(path, size)
        return self._archive.read(name, size)

    def open_file(self, path: str) -> IO[bytes]:
        if (name := self._name(path)) is None:
            return super().open_file(path)
        return self._archive.open(name)

    def has_undecoded_names(self) -> bool:
        if self._options.zip_encoding:
            return False
        archive = self._first_listing
        # A short name in another encoding can pass for UTF-8. With no table, the key is for it.
        is_meant = self._options.encoding and not any(map(_TEXT_FILE.search, archive.files))
        return not archive.is_unicode or bool(is_meant and archive.has_unmarked_names)

    def add_places(self, catalog: Catalog) -> Catalog:
        top = os.path.join(self.file, "")
        names = (catalog.path(row).removeprefix(top) for row in range(len(catalog)))
        entries = (self._archive.files.get(name, MISSING) for name in names)
        table = np.fromiter(entries, np.dtype((np.int64, len(MISSING))), len(catalog))
        return dataclasses.replace(catalog, archive=self.file, entries=table)

    def image_reader(self, catalog: Catalog) -> ImageReader:
        return ArchiveReader(self.file, catalog.entries)


class ArchiveReader(ImageReader):
    """Reads a catalog's images at the offsets in `entries`, without listing the archive."""

    def __init__(self, file: str, entries: np.ndarray) -> None:
        self._reader, self._entries = EntryReader(file), entries
        # The native pass tests an image's checksum the first time that this process reads it.
        self._trusted = np.zeros(len(entries), bool)

    def __reduce__(self) -> tuple[type, tuple[str, np.ndarray]]:
        return ArchiveReader, (self._reader.file, self._entries)

    def size(self, row: int) -> int:
        return int(self._entries[row, OWN_SIZE])

    def read(self, row: int) -> bytes:
        return self._reader.read(self._entries[row].tolist())

    def locate(self, rows: np.ndarray) -> Places:
        table = place_table(rows, rows)
        table[:, DESCRIPTOR] = self._reader.descriptor
        table[:, [OFFSET, SIZE, INFLATED, CHECKSUM]] = self._entries[rows]
        table[self._trusted[rows], CHECKSUM] = -1
        return Places(table, b"", b"", lambda intact: self._trusted.put(rows[intact], True))
