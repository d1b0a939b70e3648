"""Images inside uncompressed tar files, read in place."""

import contextlib
import os
import weakref
import zlib
from typing import Self

import numpy as np

from classifiers.data import limits
from classifiers.data.images.large_files import admit_large_file
from classifiers.data.index.catalog import (
    Catalog,
)
from classifiers.data.storage.base import ImageReader
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.storage.places import CHECKSUM, DESCRIPTOR, OFFSET, SIZE, Places, place_table
from classifiers.runtime.images import memory
from classifiers.runtime.images.general import SIGNATURE_BYTES
from classifiers.utils.errors import UnreadableImage

_MAX_OPEN_SHARDS = 200


class ShardStorage(FolderStorage):
    """A folder of tar files. The catalog has each image's shard, offset and size."""

    @classmethod
    def of_catalog(cls, catalog: Catalog) -> Self | None:
        return cls() if catalog.shards else None

    def image_reader(self, catalog: Catalog) -> ImageReader:
        return ShardReader(catalog)


class ShardReader(ImageReader):
    """Reads an image with one `pread`. Mapping the shards would grow the process with every
    epoch, and turn a lost network disk into a crash."""

    def __init__(self, catalog: Catalog, has_checksums: bool = False) -> None:
        self.catalog, self._has_checksums = catalog, has_checksums
        self._files = [os.path.join(catalog.shard_folder, name) for name in catalog.shards]
        self._open: dict[int, int] = {}
        names = list(map(os.fsencode, self._files))
        self._names, bounds = b"".join(names), np.cumsum([0, *map(len, names)])
        self._shard_places = place_table(bounds[:-1], bounds[1:])
        # Each image's checksum is tested the first time that this process reads it.
        self._trusted = np.full(len(catalog), not has_checksums)
        weakref.finalize(self, _close_all, self._open)

    def __reduce__(self) -> tuple[type, tuple[Catalog, bool]]:
        return ShardReader, (self.catalog, self._has_checksums)

    def size(self, row: int) -> int:
        return int(self.catalog.places[row, 2])

    def read(self, row: int) -> bytes:
        shard, offset, size = self.catalog.places[row].tolist()
        descriptor = self._open.get(shard)
        try:
            if descriptor is None:
                descriptor = os.open(self._files[shard], os.O_RDONLY)
                if len(self._open) < _MAX_OPEN_SHARDS:
                    self._open.setdefault(shard, descriptor)
            if size > memory.ALLOWANCE:
                head = os.pread(descriptor, SIGNATURE_BYTES, offset)
                admit_large_file(head, size, limits.MAX_MEMBER_BYTES)
            data = os.pread(descriptor, size, offset)
        except OSError as error:
            raise UnreadableImage(f"{self._files[shard]}: {error.strerror or error}") from error
        finally:
            if descriptor is not None and self._open.get(shard) != descriptor:
                os.close(descriptor)
        if not self._trusted[row]:
            if zlib.crc32(data) != self.catalog.checksums[row]:
                raise UnreadableImage(f"damaged in {self._files[shard]} (wrong checksum)")
            self._trusted[row] = True
        return data

    def locate(self, rows: np.ndarray) -> Places:
        places = self.catalog.places.take(rows, axis=0)
        if len(self._open) < min(len(self._files), _MAX_OPEN_SHARDS):
            self._keep_open(set(places[:, 0].tolist()))
        table = self._shard_places.take(places[:, 0], axis=0)
        table[:, OFFSET : SIZE + 1] = places[:, 1:]
        if 0 not in (trusted := self._trusted.take(rows)).tobytes():
            return Places(table, self._names)
        table[~trusted, CHECKSUM] = self.catalog.checksums[rows[~trusted]]
        return Places(table, self._names, b"", lambda intact: self._trusted.put(rows[intact], True))

    def _keep_open(self, shards: set[int]) -> None:
        for shard in shards - self._open.keys():
            with contextlib.suppress(OSError):  # `read` will say why
                if len(self._open) < _MAX_OPEN_SHARDS:
                    descriptor = os.open(self._files[shard], os.O_RDONLY)
                    if self._open.setdefault(shard, descriptor) != descriptor:
                        os.close(descriptor)
                    self._shard_places[shard, DESCRIPTOR] = self._open[shard]


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
