"""The images of Parquet files, copied once into packs, since a row group is no place to seek in.

A pack holds one column of one file and no labels, so it serves whatever the other keys say.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.index_file import write_index
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.pack import INDEX_NAME, open_pack
from classifiers.data.storage.shard_writer import ShardWriter
from classifiers.data.storage.stamps import stamp
from classifiers.data.tables.parquet_file import ParquetFile
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import explain_write_errors, locked
from classifiers.utils.logs import progress_bar

logger = logging.getLogger(__name__)
_SHARD_BYTES = 1 << 32
_BYTES_PER_MEMBER = 1024  # tar's header and padding, at most


def packs_folder() -> Path:
    return cache_folder().absolute() / "parquet"


class PackedImages:
    """The images of `files`, in the order of their rows.

    Attributes:
        names: each image's stored path, or else its file and row. Other images of the same path
            get `#2`, `#3` and so on.
    """

    def __init__(self, builder: ScanBuilder, files: Sequence[ParquetFile], column: str) -> None:
        self.names: list[str] = []
        self._rows: dict[str, int] = {}
        self._shards: dict[str, int] = {}
        places, checksums = [], []
        namesakes: dict[str, dict[tuple[int, int], int]] = {}
        for file, pack in zip(files, _packs(files, column)):
            builder.watched |= pack.watched
            places.append(pack.places + np.array([len(self._shards), 0, 0]))
            checksums.append(pack.checksums)
            for shard, size in pack.shards.items():
                builder.watch(path := os.path.join(pack.shard_folder, shard))
                self._shards[os.path.relpath(path, packs_folder())] = size
            file_name = os.path.relpath(file.path, builder.base)
            for row, content in enumerate(zip(pack.places[:, 2].tolist(), pack.checksums.tolist())):
                name = _below(os.fsdecode(pack.name(row))) or _below(f"{file_name}/{row:06d}")
                alike = namesakes.setdefault(name, {})
                number = alike.setdefault(content, len(alike) + 1)
                self.names.append(name := f"{name}#{number}" if number > 1 else name)
                self._rows.setdefault(name, len(self.names) - 1)
        self._places, self._checksums = np.concatenate(places), np.concatenate(checksums)

    def place(self, catalog: Catalog) -> Catalog:
        """A catalog of some of `names`, with where their images lie."""
        rows = [self._rows[os.fsdecode(catalog.name(row))] for row in range(len(catalog))]
        return dataclasses.replace(
            catalog,
            shard_folder=str(packs_folder()),
            shards=self._shards,
            places=self._places[rows],
            checksums=self._checksums[rows],
        )


def _below(path: str) -> str:
    return os.path.normpath("/" + path.replace("\\", "/")).lstrip("/")


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _place(file: ParquetFile, column: str) -> Path:
    """The pack's folder in the cache, named by the file's folder, its version and the column."""
    folder, name = os.path.split(file.path)
    return packs_folder() / _digest(folder) / _digest(name, file.stamp) / _digest(column)


def _current(place: Path) -> Catalog | None:
    with contextlib.suppress(UserError):  # the index is written last
        pack = open_pack(str(place))
        if all(stamp(path) == before for path, before in pack.watched.items()):
            return pack
    return None


def _packs(files: Sequence[ParquetFile], column: str) -> list[Catalog]:
    places = [_place(file, column) for file in files]
    if not all(map(_current, places)):
        # One process converts. The others wait for as long as it lives, and then find its result.
        with explain_write_errors(packs_folder()), locked(packs_folder() / "lock"):
            if missing := [file for file, place in zip(files, places) if not _current(place)]:
                _remove_stale(missing, column)
                _convert(missing, column)
    return [open_pack(str(place)) for place in places]


def _remove_stale(files: Sequence[ParquetFile], column: str) -> None:
    """Removes unfinished packs, and the packs of files that have changed or are gone."""
    for file in files:
        shutil.rmtree(_place(file, column), ignore_errors=True)
    for folder in {os.path.dirname(file.path) for file in files}:
        present = {_digest(n, stamp(os.path.join(folder, n))) for n in os.listdir(folder)}
        for version in (packs_folder() / _digest(folder)).glob("*"):
            if version.name not in present:
                shutil.rmtree(version, ignore_errors=True)


def _convert(files: Sequence[ParquetFile], column: str) -> None:
    count = sum(map(len, files))
    measuring = progress_bar(files, "measuring", leave=False, delay=2, unit=" files")
    needed = sum(file.image_bytes(column) for file in measuring) + count * _BYTES_PER_MEMBER
    free = shutil.disk_usage(packs_folder()).free
    source = os.path.commonpath([file.path for file in files])
    require(
        needed <= free,
        f"The images of {source} need {needed / 1e6:,.1f} MB in {packs_folder()}, which has "
        f"{free / 1e6:,.1f} MB free. Make room, or set CLASSIFIERS_CACHE to a larger disk.",
    )
    logger.info(
        f"Copying the {count:,} images of {source} ({needed / 1e6:,.1f} MB) to {packs_folder()}. "
        "This is done once."
    )
    with progress_bar(None, "converting", count, leave=False, unit=" images") as progress:
        for file in files:
            (place := _place(file, column)).mkdir(parents=True, exist_ok=True)
            try:
                _write_pack(file, column, place, progress)
            except BaseException:
                shutil.rmtree(place, ignore_errors=True)
                raise


def _write_pack(file: ParquetFile, column: str, place: Path, progress: tqdm) -> None:
    builder, checksums = ScanBuilder(FolderStorage(), file.path), []
    builder.watched[file.path] = file.stamp
    with contextlib.closing(ShardWriter(place, _SHARD_BYTES)) as shards:
        for row, (data, path) in enumerate(zip(file.images(column), file.paths(column))):
            if data is None and path:  # among embedded images, one that is only named
                builder.watch(loose := file.resolve(path))
                with contextlib.suppress(OSError):  # it will be reported as unreadable
                    storage = storage_at(loose)
                    data = storage.read(loose)
            shards.begin_sample("all")
            builder.add([path], "", place=shards.add(f"{row:09d}.img", data or b""))
            checksums.append(zlib.crc32(data or b""))
            progress.update()
    require(
        stamp(file.path) == file.stamp,
        f"{file.path} changed while it was read. Try again once it is whole.",
    )
    builder.shards = shards.sizes
    pack = dataclasses.replace(builder.build("a pack"), checksums=np.array(checksums, np.uint32))
    write_index(place / INDEX_NAME, pack)
