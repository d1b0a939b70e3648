"""Keeps the catalogs of large datasets between runs, outside the datasets."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import time
from pathlib import Path

from classifiers import __version__
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.index_file import FORMAT_VERSION, BadIndex, read_index, write_index
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.scan import scan
from classifiers.data.storage.stamps import stamp
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError
from classifiers.utils.files import locked

logger = logging.getLogger(__name__)
_WORTH_CACHING = 1000  # images
# Raise this whenever the same files and keys come to give another catalog, or a refusal.
_READING_VERSION = 4


def cached_scan(root: str, options: ReadOptions) -> Catalog:
    """Returns the cached catalog of `root`, or scans it if any of its folders or tables has
    changed.
    """
    fields = [field.name for field in dataclasses.fields(Catalog)]
    reading = f"{__version__} {FORMAT_VERSION} {_READING_VERSION} {fields} {root} {options}"
    key = hashlib.sha256(os.fsencode(reading)).hexdigest()[:24]
    file = cache_folder() / f"{key}.index"
    if catalog := _read_if_current(file):
        return catalog
    with contextlib.ExitStack() as stack:  # one rank scans, and the others then find its result
        with contextlib.suppress(OSError):  # a read-only cache only costs time
            stack.enter_context(locked(file.parent / "lock"))
        if catalog := _read_if_current(file):
            return catalog
        started = time.time_ns()
        catalog = scan(root, options)
        is_pack = len(catalog.checksums) and not catalog.watched  # which has an index of its own
        if len(catalog) < _WORTH_CACHING or is_pack or not _had_settled(catalog, started):
            return catalog
        try:
            write_index(file, catalog)
        except UserError as error:
            logger.debug(f"The index is not cached: {error}")
        return _read_if_current(file) or catalog


def _read_if_current(file: Path) -> Catalog | None:
    try:
        catalog = _read(file, tuple(stamp(str(file))))
    except BadIndex:
        return None
    unchanged = all(stamp(path) == before for path, before in catalog.watched.items())
    return catalog if unchanged else None


@functools.lru_cache(4)
def _read(file: Path, version: tuple[int, ...]) -> Catalog:
    return read_index(file)


def _had_settled(catalog: Catalog, started: int) -> bool:
    """Whether the last change is old enough that a further one would alter the time stamps."""
    newest = max(changed for changed, _, _ in catalog.watched.values())
    tick = 2 * 10**9 if newest % 10**9 == 0 else 2 * 10**7
    return not started - tick < newest < time.time_ns() + tick
