"""A catalog in one file, memory-mapped, so that all processes of a machine share one copy.

The layout: a line with the format version, a line of JSON, the arrays (each at a multiple of
eight bytes, little-endian), and the CRC-32 of all that.
"""

import dataclasses
import json
import mmap
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from classifiers.data.sources.catalog import LEFT_OUT, SPLITS, Catalog
from classifiers.errors import UserError
from classifiers.files import atomic_write

FORMAT_VERSION = 2  # adds `_ADDED`. A catalog that needs none of them is written as format 1
_ADDED = ("label_sets", "groups", "chosen", "corrected", "archive", "entries")
_MAGIC = b"classifiers index, format "
_ARRAYS = {"names": "u1", "bounds": "<i8", "labels": "<i4", "splits": "u1", "draws": "<u4"}
_ARRAYS |= {"places": "<i8", "checksums": "<u4", "groups": "<u8", "corrected": "<i4"}
_ARRAYS |= {"entries": "<i8"}


class BadIndex(UserError):
    pass


def write_index(path: Path, catalog: Catalog) -> None:
    with atomic_write(path) as file:
        checksum = 0
        for piece in _pieces(catalog):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(checksum.to_bytes(4, "little"))


def _pieces(catalog: Catalog) -> Iterator[bytes | memoryview]:
    header = {field.name: getattr(catalog, field.name) for field in dataclasses.fields(catalog)}
    version = 2 if any(header[key] is not None and len(header[key]) for key in _ADDED) else 1
    header = {key: value for key, value in header.items() if version > 1 or key not in _ADDED}
    kinds = {name: kind for name, kind in _ARRAYS.items() if name in header}
    arrays = [np.ascontiguousarray(header[name], kind).ravel() for name, kind in kinds.items()]
    header |= {name: len(array) for name, array in zip(kinds, arrays)}
    text = b"%s%d\n%s\n" % (_MAGIC, version, json.dumps(header).encode())
    for piece in (memoryview(text), *(array.data for array in arrays)):
        yield piece
        yield bytes(-piece.nbytes % 8)


def read_index(path: Path) -> Catalog:
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        version = int(data.readline().removeprefix(_MAGIC))
        if zlib.crc32(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ValueError("wrong checksum")
        catalog = _parse(data) if version <= FORMAT_VERSION else None
    except (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise BadIndex(f"{path} is damaged ({str(error)[:80]}). Pack or copy it again.") from error
    if catalog is None:
        raise BadIndex(f"{path} has format {version}, from a later release. Upgrade classifiers.")
    return catalog


def _parse(data: mmap.mmap) -> Catalog:
    header = {"groups": 0, "corrected": 0, "entries": 0, **json.loads(data.readline())}
    offset = data.tell()
    for name, kind in _ARRAYS.items():
        offset += -offset % 8
        header[name] = np.frombuffer(data, kind, header[name], offset)
        offset += header[name].nbytes
    header["places"] = header["places"].reshape(-1, 3)
    header["entries"] = header["entries"].reshape(-1, 4)
    catalog = Catalog(**header)
    if not _is_consistent(catalog):
        raise ValueError("its parts do not agree")
    return catalog


def _is_consistent(catalog: Catalog) -> bool:
    """A checksum proves nothing about a file that was made wrong."""
    count, places, shards = len(catalog), catalog.places, catalog.shards
    collections = (catalog.classes, catalog.warnings, shards, catalog.problems, catalog.watched)
    if list(map(type, collections)) != [list, list, dict, dict, dict]:
        return False
    texts = [catalog.layout, catalog.base, catalog.fingerprint, catalog.shard_folder]
    texts += [*catalog.classes, *catalog.warnings, *catalog.problems.values()]
    sizes = np.array(list(shards.values()), np.int64)
    return bool(
        all(isinstance(text, str) for text in texts)
        and len(catalog.splits) == len(catalog.draws) == len(catalog.bounds) - 1 == count > 0
        and len(places) == (count if shards else 0)
        and len(catalog.entries) == (count if catalog.archive else 0)
        and not (catalog.archive and shards)
        and {len(catalog.checksums), len(catalog.groups), len(catalog.corrected)} <= {0, count}
        and isinstance(catalog.chosen, dict)
        and _has_valid_labels(catalog)
        and catalog.splits.max() < len(SPLITS)
        and not any(os.path.isabs(name) or ".." in name.split("/") for name in shards)
        and (places >= 0).all()
        and (places[:, 2] <= sizes[places[:, 0]] - places[:, 1]).all()
    )


def _has_valid_labels(catalog: Catalog) -> bool:
    sets, numbers, final = catalog.label_sets, range(len(catalog.classes)), catalog.final_labels
    if sets is not None and not (
        isinstance(sets, list)
        and all(isinstance(own, list) and own == sorted(set(own)) for own in sets)
        and all(type(label) is int and label in numbers for own in sets for label in own)
    ):
        return False
    limit = len(numbers if sets is None else sets)
    is_listed_well = 0 <= catalog.labels.min() <= catalog.labels.max() < limit
    return bool(is_listed_well and final.min() >= LEFT_OUT and 0 <= final.max() < limit)
