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
from typing import Any

import numpy as np

from classifiers.data import limits
from classifiers.data.index.catalog import LEFT_OUT, SPLITS, Catalog
from classifiers.utils.errors import UserError
from classifiers.utils.files import atomic_write
from classifiers.utils.validation import Count, validated

FORMAT_VERSION = 3
_MAGIC = b"classifiers index, format "
_ARRAYS = {"names": "u1", "bounds": "<i8", "labels": "<i4", "splits": "u1", "draws": "<u4"}
_ARRAYS |= {"places": "<i8", "checksums": "<u4", "groups": "<u8", "corrected": "<i4"}
_ARRAYS |= {"entries": "<i8", "digests": "<u8", "values": "<f8"}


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
    arrays = [np.ascontiguousarray(header[name], kind).ravel() for name, kind in _ARRAYS.items()]
    header |= {name: len(array) for name, array in zip(_ARRAYS, arrays)}
    header["targets"] = [target.to_dict() for target in catalog.targets]
    text = b"%s%d\n%s\n" % (_MAGIC, FORMAT_VERSION, json.dumps(header).encode())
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


def _upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """Fills in the fields that earlier formats lack."""
    # Formats 1 and 2 recorded the form of a pack's images only in these fixed descriptions.
    description = str(header["layout"])
    image_form = "resized" if description.startswith("a pack at short side") else "original"
    image_form = "raw" if description.startswith("a raw pack") else image_form
    empty_arrays = dict.fromkeys(("groups", "corrected", "entries", "digests", "values"), 0)
    return {**empty_arrays, "image_form": image_form, **header}


def _parse(data: mmap.mmap) -> Catalog:
    header = _upgraded(json.loads(data.readline()))
    offset = data.tell()
    for name, kind in _ARRAYS.items():
        offset += -offset % 8
        header[name] = np.frombuffer(data, kind, validated(Count, header[name], name), offset)
        offset += header[name].nbytes
    header["places"] = header["places"].reshape(-1, 3)
    header["entries"] = header["entries"].reshape(-1, 4)
    width = len(header.get("targets", ()))
    header["values"] = header["values"].reshape((-1, width) if width else (0, 0))
    catalog = validated(Catalog, Catalog(**header))
    if not _is_consistent(catalog):
        raise ValueError("its parts do not agree")
    return catalog


def _is_consistent(catalog: Catalog) -> bool:
    """Whether the arrays agree with each other. A checksum does not detect a file that was written
    wrongly.
    """
    count, places, shards = len(catalog), catalog.places, catalog.shards
    paths = [catalog.base, catalog.archive, *catalog.watched, *shards]
    sizes = np.array(list(shards.values()), np.int64)
    return bool(
        not any("\0" in path for path in paths)
        and len(catalog.splits) == len(catalog.draws) == len(catalog.bounds) - 1 == count > 0
        and len(places) == (count if shards else 0)
        and len(catalog.entries) == (count if catalog.archive else 0)
        and not (catalog.archive and shards)
        and {len(catalog.checksums), len(catalog.groups), len(catalog.corrected)} <= {0, count}
        and len(catalog.digests) in (0, count)
        and 0 <= catalog.bounds[0] <= catalog.bounds[-1] <= len(catalog.names)
        and (np.diff(catalog.bounds) >= 0).all()
        and _has_valid_labels(catalog)
        and catalog.splits.max() < len(SPLITS)
        and not any(os.path.isabs(name) or ".." in name.split("/") for name in shards)
        and (places >= 0).all()
        and (places[:, 2] <= sizes[places[:, 0]] - places[:, 1]).all()
    )


def _has_valid_values(catalog: Catalog) -> bool:
    targets = catalog.targets
    for target, column in zip(targets, catalog.values.T):
        known = column[~np.isnan(column)]
        if target.task == "regression":
            is_valid = np.abs(known) <= limits.MAX_NUMBER
        else:
            is_valid = np.isin(known, np.arange(len(target.classes) or 2))
        if not is_valid.all() or bool(target.classes) != (target.task == "single_label"):
            return False
    has_own_names = len({target.name for target in targets}) == len(targets)
    return has_own_names and catalog.classes == [n for t in targets for n in t.logit_names]


def _has_valid_labels(catalog: Catalog) -> bool:
    sets, numbers, final = catalog.label_sets, range(len(catalog.classes)), catalog.final_labels
    if sets is not None and not (
        all(label_set == sorted(set(label_set)) for label_set in sets)
        and all(label in numbers for label_set in sets for label in label_set)
    ):
        return False
    if catalog.targets and not (sets is None and _has_valid_values(catalog)):
        return False
    limit = len(catalog.values if catalog.targets else numbers if sets is None else sets)
    is_listed_well = 0 <= catalog.labels.min() <= catalog.labels.max() < limit
    return bool(is_listed_well and final.min() >= LEFT_OUT and 0 <= final.max() < limit)
