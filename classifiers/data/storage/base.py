"""The interface through which a dataset's files are listed and read, wherever they are kept."""

import abc
import os
from collections.abc import Iterator
from typing import IO, Self

import numpy as np

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.places import Places


class ImageReader(abc.ABC):
    """Reads the images of one catalog, by row. Any number of threads may read at once."""

    @abc.abstractmethod
    def read(self, row: int) -> bytes:
        """The encoded image. Raises `OSError` if it cannot be read."""

    @abc.abstractmethod
    def size(self, row: int) -> int:
        """The encoded image's size in bytes, or 0 if it is missing."""

    def locate(self, rows: np.ndarray) -> Places | None:
        """Where the native decoder finds these images. None if it cannot read them itself."""
        return None


class Storage(abc.ABC):
    """One kind of place for a dataset's files. `kinds.py` lists the kinds.

    Every kind is addressed by ordinary paths, such as `eggs.zip/train/a.jpg`. The layouts use
    these methods to make a catalog, and `ImageDataset` then reads it through `image_reader`.
    """

    is_remote = False  # whether each read is a request over the network

    @classmethod
    def at_path(cls, path: str, options: ReadOptions) -> Self | None:
        """The storage that holds `path`, if it is of this kind."""
        return None

    @classmethod
    def of_catalog(cls, catalog: Catalog) -> Self | None:
        """The storage that holds a catalog's images, if it is of this kind."""
        return None

    @abc.abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abc.abstractmethod
    def is_file(self, path: str) -> bool: ...

    def exists(self, path: str) -> bool:
        """Also true for a broken link."""
        return os.path.lexists(path) or self.is_folder(path) or self.is_file(path)

    @abc.abstractmethod
    def children(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        """Yields each name in `folder` and whether it is a folder, which is None for a link."""

    @abc.abstractmethod
    def file_size(self, path: str) -> int:
        """Raises `OSError` for a pipe or a device, whose content may never end."""

    @abc.abstractmethod
    def read(self, path: str) -> bytes:
        """A whole image file. Raises `UnreadableImage`, which is an `OSError`."""

    @abc.abstractmethod
    def read_start(self, path: str, size: int) -> bytes:
        """The first `size` bytes of any file."""

    @abc.abstractmethod
    def open_file(self, path: str) -> IO[bytes]:
        """A stream that need not be able to seek. Check `file_size` first."""

    def has_undecoded_names(self) -> bool:
        """Whether this is an archive whose names are not UTF-8, and has no `zip_encoding`."""
        return False

    def add_places(self, catalog: Catalog) -> Catalog:
        """Returns a new catalog with whatever `image_reader` needs to find its images."""
        return catalog

    @abc.abstractmethod
    def image_reader(self, catalog: Catalog) -> ImageReader: ...
