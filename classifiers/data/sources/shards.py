"""Datasets in tar shards: our packs, and uncompressed WebDataset shards made by others."""

import contextlib
import dataclasses
import json
import os
import shutil
import tarfile
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from classifiers.data.sources.catalog import (
    SPLITS,
    TRAIN,
    Catalog,
    CatalogBuilder,
    dev_is_a_split,
    split_in_name,
)
from classifiers.data.sources.cells import is_image_name
from classifiers.data.sources.index_file import read_index
from classifiers.data.sources.source import CHECKSUM, DESCRIPTOR, OFFSET, SIZE, Places, place_table
from classifiers.data.sources.storage import stamp
from classifiers.data.sources.walk import Entries, holds_images, is_hidden, list_folder
from classifiers.errors import UnreadableImage, UserError, require
from classifiers.files import explain_write_errors, locked
from classifiers.logs import progress_bar

INDEX_NAME = "classifiers.index"
STAGING_NAME = ".packing"  # exists for as long as a pack is unfinished
OWNER = "classifiers"  # of the members of our shards, which tells them from others'
_LABEL_PARTS = ("label", "cls", "cls2", "class")  # as suffixes, or as keys in JSON
_MAX_OPEN_SHARDS = 200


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
        found = stamp(os.path.join(root, name))[1] if "\0" not in name else 0
        require(
            found == size,
            f"The pack {root} is damaged: {name} has {found:,} bytes instead of {size:,}. "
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


def find_shards(
    builder: CatalogBuilder, entries: Entries, splits: dict[int, str], is_stated: bool
) -> dict[str, int]:
    """The split of each shard. Archives beside unpacked images are not shards."""
    shards: dict[str, int] = {}
    for split, folder in splits.items() or [(None, "")]:
        builder.watch(path := os.path.join(builder.base, folder))
        inside = list_folder(path) if folder else entries
        tars = [name for name in inside.others if name.endswith(".tar")]
        unpacked = (holds_images(os.path.join(path, name)) for name in inside.folders)
        if not is_stated and (len(inside.images) > len(tars) or any(unpacked)):
            return {}
        require(
            tars
            or inside.folders
            or not any(name.endswith((".tar.gz", ".tgz")) for name in inside.others),
            f"{path} holds compressed archives. Unpack them, or gunzip them if they are shards.",
        )
        dev = dev_is_a_split(tars)
        shards |= {os.path.join(folder, n): split or split_in_name(n, dev) or TRAIN for n in tars}
    return shards


def add_shards(builder: CatalogBuilder, shards: dict[str, int]) -> None:
    for name, split in progress_bar(shards.items(), "indexing shards", leave=False, delay=2):
        builder.watch(file := os.path.join(builder.base, name))
        try:
            samples = _read_samples(file)
        except (tarfile.TarError, OSError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{file} is damaged, or not an uncompressed tar ({error}).") from error
        number, builder.shards[name] = len(builder.shards), os.path.getsize(file)
        for key, parts in samples.items():
            require(
                "image" in parts and "label" in parts,
                f"{file}: {key} needs an image and a label (.cls, or `label` in .json). "
                "If this is an ordinary archive of images, unpack it.",
            )
            member = parts["image"]
            place = (number, member.offset_data, member.size)
            label = parts["label"]
            require(
                builder.multi_label or not isinstance(label, list) or len(label) == 1,
                f"{file}: {key} has the labels {label}. Set multi_label=true.",
            )
            labels = label if builder.multi_label and isinstance(label, list) else [label]
            builder.add([f"{name}/{member.name}"], list(map(str, labels)), split, place)


def numbers_its_classes(catalog: Catalog) -> bool:
    """Whether the labels are WebDataset's class numbers, in its shards or in a pack of them."""
    is_from_shards = bool(catalog.shards) and b".tar/" in catalog.name(0)
    return is_from_shards and all(name.isdecimal() for name in catalog.classes)


def _read_samples(file: str) -> dict[str, dict[str, Any]]:
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    with open(file, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            require(
                member.uname != OWNER,
                f"{file} is part of a pack, whose {INDEX_NAME} is missing here. Give the pack's "
                "folder, or pack or copy it again.",
            )
            folder, name = os.path.split(member.name)
            stem, dot, part = name.partition(".")
            if not member.isfile() or not dot or is_hidden(name):
                continue
            sample = samples[os.path.join(folder, stem)]
            if is_image_name(name):
                if "image" not in sample or "." not in part:  # 0.jpg rather than 0.depth.png
                    sample["image"] = member
            elif part in (*_LABEL_PARTS, "json"):
                text = os.pread(stream.fileno(), min(member.size, 1 << 20), member.offset_data)
                if part != "json":
                    sample["label"] = text.decode().strip()
                elif isinstance(facts := json.loads(text), dict):
                    for key in filter(facts.__contains__, _LABEL_PARTS):
                        sample.setdefault("label", facts[key])
        if os.pread(stream.fileno(), 512, archive.offset) != bytes(512):
            raise tarfile.ReadError("it ends too soon")
    return samples


class ShardReader:
    """Reads an image with one `pread`. Mapping the shards would grow the process with every
    epoch, and turn a lost network disk into a crash."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._files = [os.path.join(catalog.shard_folder, name) for name in catalog.shards]
        self._open: dict[int, int] = {}
        names = list(map(os.fsencode, self._files))
        self._names, bounds = b"".join(names), np.cumsum([0, *map(len, names)])
        self._shard_places = place_table(bounds[:-1], bounds[1:])
        # Each image's checksum is tested the first time that this process reads it.
        self._trusted = np.full(len(catalog), not len(catalog.checksums))
        weakref.finalize(self, _close_all, self._open)

    def __reduce__(self) -> tuple[type, tuple[Catalog]]:
        return ShardReader, (self.catalog,)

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
            data = os.pread(descriptor, size, offset)
        except OSError as error:
            raise UnreadableImage(f"{self._files[shard]}: {error.strerror}") from error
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
