"""Caches the digests of a dataset's files between runs, outside the dataset.

Each digest is stored with the version of its file, which is a hash of the file's name, size, inode
and change time. Only files with a new version are read again. Version 0 marks a file whose status
cannot be relied on, and its digest is never cached.
"""

import contextlib
import hashlib
import logging
import os
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from classifiers.data.datasets.file_digests import read_digests
from classifiers.data.images import read_file
from classifiers.data.index.catalog import Catalog
from classifiers.data.storage.stamps import stamp
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError
from classifiers.utils.files import atomic_write, locked

logger = logging.getLogger(__name__)
MAX_CHECKED_FILES = 200_000  # with more, and unchanged folders, only a sample's status is checked
_SAMPLE = 2_000
_WORTH_CACHING_FILES, _WORTH_CACHING_BYTES = 1_000, 20_000_000
_WORTH_ANNOUNCING = 20_000  # files


class _Files(NamedTuple):
    """Describes the files of a dataset. Its functions take row numbers."""

    place: str  # names the cache file
    listing: str  # changes with the files' names or order, and when one of their folders changes
    size: int
    read: Callable[[int], bytes]
    stored_size: Callable[[int], int]
    versions: Callable[[np.ndarray], np.ndarray]


def catalog_digests(
    catalog: Catalog, root: str, rows: np.ndarray, read: Callable[[int], bytes]
) -> np.ndarray:
    """Returns the digests of the given rows of a catalog. `read` returns the bytes of a row."""
    if len(catalog.digests):
        return catalog.digests[rows]
    containers = [os.path.join(catalog.shard_folder, name) for name in catalog.shards]
    containers += filter(None, [catalog.archive])
    container_versions = np.array([_version(file) for file in containers], np.uint64)

    def versions(rows: np.ndarray) -> np.ndarray:
        if catalog.is_loose:
            return _file_versions(list(map(catalog.file, rows.tolist())))
        numbers = catalog.places[rows, 0] if catalog.shards else np.zeros(len(rows), int)
        offsets = catalog.places[rows, 1] if catalog.shards else catalog.entries[rows, 0]
        outer = container_versions[numbers]
        return np.where(outer == 0, outer, outer + offsets.astype(np.uint64))

    def stored_size(row: int) -> int:
        if catalog.is_loose:
            return stamp(catalog.path(row))[1]
        return int(catalog.places[row, 2] if catalog.shards else catalog.entries[row, 2])

    listing = _short_hash(catalog.fingerprint, catalog.watched, container_versions.tolist())
    return _digests(_Files(root, listing, len(catalog), read, stored_size, versions), rows)


def file_digests(root: str, paths: Sequence[str]) -> np.ndarray:
    """Returns the digests of `paths`, which are files below the folder `root`."""
    files = _Files(
        f"files below {os.path.abspath(root)}",
        _short_hash(paths, [stamp(folder) for folder in sorted(set(map(os.path.dirname, paths)))]),
        len(paths),
        lambda row: read_file(paths[row]),
        lambda row: stamp(paths[row])[1],
        lambda rows: _file_versions([paths[row] for row in rows.tolist()]),
    )
    return _digests(files, np.arange(len(paths)))


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _file_versions(paths: Sequence[str | bytes]) -> np.ndarray:
    return np.fromiter(map(_version, paths), np.uint64, len(paths))


def _version(path: str | bytes) -> int:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0
    changed = status.st_ctime_ns
    # A further write within the same tick of the file system's clock would change nothing here.
    if abs(time.time_ns() - changed) < (2 * 10**7 if changed % 10**9 else 2 * 10**9):
        return 0
    name = zlib.crc32(os.fsencode(path))
    return hash((name, status.st_size, status.st_ino, status.st_mtime_ns, changed)) % 2**64


def _digests(files: _Files, rows: np.ndarray) -> np.ndarray:
    has_few_files = len(rows) < _WORTH_CACHING_FILES
    if has_few_files and sum(map(files.stored_size, rows.tolist())) < _WORTH_CACHING_BYTES:
        return read_digests(files.read, rows)
    file = cache_folder() / "digests" / f"{_short_hash(files.place)}.npz"
    versions, digests, is_current = _load(file, files, rows)
    if is_current and digests[rows].all():
        return digests[rows]
    with contextlib.ExitStack() as stack:  # one rank reads while the others wait for its result
        before = stamp(str(file))
        with contextlib.suppress(OSError):  # a read-only cache only costs time
            stack.enter_context(locked(file.with_suffix(".lock")))
        if stamp(str(file)) != before:
            versions, digests, is_current = _load(file, files, rows)
        unread = rows[digests[rows] == 0]
        if len(unread) >= _WORTH_ANNOUNCING:
            logger.info(f"Reading {len(unread):,} images once, to know them by their content.")
        digests[unread] = read_digests(files.read, unread)
        if not is_current or digests[unread].any():
            _save(file, files.listing, versions, np.where(versions == 0, versions, digests))
    return digests[rows]


def _load(file: Path, files: _Files, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Reads the cache file.

    Returns:
        The version and the digest of every file, and whether the cache was written for the current
            listing. Both arrays are up to date for `rows`. A digest is 0 if its file still has to
            be read.
    """
    try:
        with np.load(file) as stored:
            listing, (versions, digests) = str(stored["listing"]), stored["table"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        versions, digests = np.zeros((2, files.size), np.uint64)
        versions[rows] = files.versions(rows)
        return versions, digests, False
    if listing != files.listing:
        current, order = files.versions(np.arange(files.size)), versions.argsort()
        matches = order[versions[order].searchsorted(current).clip(max=len(order) - 1)]
        return current, digests[matches] * (versions[matches] == current), False
    if len(rows) > MAX_CHECKED_FILES:
        is_cached = digests[rows] != 0
        sample = rows[is_cached][:: len(rows) // _SAMPLE + 1]
        if np.array_equal(files.versions(sample), versions[sample]):
            rows = rows[~is_cached]
    current = files.versions(rows)
    digests[rows[current != versions[rows]]] = 0
    versions[rows] = current
    return versions, digests, True


def _save(file: Path, listing: str, versions: np.ndarray, digests: np.ndarray) -> None:
    try:
        with atomic_write(file) as stream:
            np.savez(stream, listing=listing, table=np.stack([versions, digests]))
    except UserError as error:
        logger.debug(f"The digests are not cached: {error}")
