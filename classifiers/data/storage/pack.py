"""A pack: the tar shards that `classifiers pack` writes, with an index and checksums."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from classifiers.data.index.catalog import (
    SPLITS,
    Catalog,
)
from classifiers.data.index.index_file import read_index
from classifiers.data.storage.base import ImageReader
from classifiers.data.storage.shards import ShardReader, ShardStorage
from classifiers.data.storage.stamps import stamp
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import explain_write_errors, locked

INDEX_NAME = "classifiers.index"
STAGING_NAME = ".packing"  # exists for as long as a pack is unfinished
OWNER = "classifiers"  # the owner of each tar member, by which a pack's shards are recognised


class PackStorage(ShardStorage):
    """Shards in which each image is checked against its CRC-32 when it is first read."""

    @classmethod
    def of_catalog(cls, catalog: Catalog) -> Self | None:
        return cls() if catalog.shards and len(catalog.checksums) else None

    def image_reader(self, catalog: Catalog) -> ImageReader:
        return ShardReader(catalog, has_checksums=True)


def is_pack(root: str) -> bool:
    return Path(root, INDEX_NAME).exists() or Path(root, STAGING_NAME).exists()


def open_pack(root: str) -> Catalog:
    index = Path(root, INDEX_NAME)
    if not index.exists():
        require(
            not Path(root, STAGING_NAME).exists(),
            f"{root} is an incomplete pack: packing was interrupted or is still running.",
        )
        raise UserError(f"{root} has no {INDEX_NAME}, which layout=pack reads.")
    catalog = read_index(index)
    require(catalog.shards, f"{index} is not the index of a pack.")
    for name, size in catalog.shards.items():
        actual_size = stamp(os.path.join(root, name))[1] if "\0" not in name else 0
        require(
            actual_size == size,
            f"The pack {root} is damaged: {name} has {actual_size:,} bytes instead of {size:,}. "
            "Pack or copy it again.",
        )
    return dataclasses.replace(catalog, shard_folder=root)


def pack_files(folder: Path) -> list[Path]:
    """The files in `folder` that have the names of a pack's."""
    shards = (folder.glob(f"{split}-{'[0-9]' * 6}.tar") for split in (*SPLITS, "all"))
    return [*folder.glob(INDEX_NAME), *(file for files in shards for file in files)]


@contextlib.contextmanager
def staging_in(folder: Path, target: str) -> Iterator[Path]:
    """A hidden folder for the shards. It marks the pack as unfinished, and so safe to redo."""
    staging, if_busy = folder / STAGING_NAME, f"Another process is packing into {target}."
    with explain_write_errors(folder):
        with locked(staging / "lock", timeout=0, if_busy=if_busy):
            try:
                yield staging
            finally:
                for shard in staging.glob("*.tar"):
                    shard.unlink()
        shutil.rmtree(staging)
