"""Ordinary files and folders on this machine."""

import os
import stat
from collections.abc import Iterator
from typing import IO

import numpy as np

from classifiers.data.images import read_file
from classifiers.data.index.catalog import Catalog
from classifiers.data.storage.base import ImageReader, Storage
from classifiers.data.storage.places import Places, place_table
from classifiers.utils.errors import UserError


class FolderStorage(Storage):
    """Each image is a file of its own."""

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def children(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        try:
            with os.scandir(folder) as listing:
                for entry in listing:  # following a link would cost a system call
                    yield entry.name, None if entry.is_symlink() else entry.is_dir()
        except OSError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}.") from error

    def file_size(self, path: str) -> int:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            raise OSError("it is not an ordinary file")
        return status.st_size

    def read(self, path: str) -> bytes:
        return read_file(path)

    def read_start(self, path: str, size: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(size)

    def open_file(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def image_reader(self, catalog: Catalog) -> ImageReader:
        return FileReader(catalog)


class FileReader(ImageReader):
    """Reads each image from its own file."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._base = catalog, os.fsencode(os.path.join(catalog.base, ""))

    def read(self, row: int) -> bytes:
        return read_file(self._catalog.file(row))

    def size(self, row: int) -> int:
        try:
            return os.path.getsize(self._catalog.file(row))
        except OSError:
            return 0

    def locate(self, rows: np.ndarray) -> Places:
        bounds = self._catalog.bounds
        return Places(place_table(bounds[rows], bounds[rows + 1]), self._catalog.names, self._base)
