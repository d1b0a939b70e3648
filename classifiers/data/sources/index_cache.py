"""Keeps the catalogs of large datasets between runs, outside the datasets."""

import contextlib
import functools
import hashlib
import logging
import os
import time
from pathlib import Path

from classifiers import __version__
from classifiers.data.sources.catalog import Catalog
from classifiers.data.sources.index_file import BadIndex, read_index, write_index
from classifiers.data.sources.layouts import scan
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.storage import stamp
from classifiers.errors import UserError
from classifiers.files import locked

logger = logging.getLogger(__name__)
_WORTH_CACHING = 1000  # images


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "classifiers")
    return Path(os.environ.get("CLASSIFIERS_CACHE") or usual)


def cached_scan(root: str, options: ReadOptions) -> Catalog:
    """Scans again if any folder or table that the catalog came from has changed."""
    key = hashlib.sha256(os.fsencode(f"{__version__} {root} {options}")).hexdigest()[:24]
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
    """A change within the same tick of the file system's clock would leave a stamp as it is."""
    newest = max(changed for changed, _, _ in catalog.watched.values())
    tick = 2 * 10**9 if newest % 10**9 == 0 else 2 * 10**7
    return not started - tick < newest < time.time_ns() + tick
