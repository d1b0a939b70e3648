"""From a URL to an up-to-date copy in this machine's cache."""

import functools
import hashlib
import logging
import os
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from detectron2.utils import comm

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.index_file import BadIndex, read_index
from classifiers.data.storage.pack import INDEX_NAME
from classifiers.data.storage.remote.copies import (
    FILES,
    Copy,
    drop_unused,
    hold,
    home_of,
    latest_whole_copy,
    mark_whole,
    whole_copy,
)
from classifiers.data.storage.remote.download import Download
from classifiers.data.storage.remote.refusals import Refused, Unreachable
from classifiers.data.storage.remote.store import Store, path_in
from classifiers.data.storage.remote.survey import Survey, outermost, survey
from classifiers.data.storage.remote.web import open_store
from classifiers.device.distributed import gather_all, wait_for_all
from classifiers.utils.cache import cache_folder
from classifiers.utils.errors import UserError, require
from classifiers.utils.files import locked
from classifiers.utils.urls import is_url

logger = logging.getLogger(__name__)
_ATTEMPTS = 3  # at a dataset that changes meanwhile


def local_copy(url: str, fetched: dict[str, Copy] | None = None) -> str:
    """The path that stands for `url`, which is fetched if need be.

    A URL in `fetched` keeps its version, without a request to the store. A new one is added.
    """
    return _copy_of(url, {} if fetched is None else fetched).local(url)


def fetch_together(roots: Iterable[str], fetched: dict[str, Copy]) -> None:
    """Leaves all ranks with the same version of each URL among `roots`. All must call it."""
    if comm.get_world_size() == 1 or not (urls := sorted(set(filter(is_url, roots)))):
        return
    wait_for_all()  # while they are still together
    for is_turn in (comm.get_local_rank() == 0, comm.get_local_rank() > 0):
        if is_turn:
            versions = tuple(_copy_of(url, fetched).place.name for url in urls)
        wait_for_all()
    require(
        len(set(gather_all(versions))) == 1,
        f"The job's processes have different versions of {' or '.join(urls)}: it changed as they "
        "fetched it, or a machine cannot reach the store. Run the same command again.",
    )


def _copy_of(url: str, fetched: dict[str, Copy]) -> Copy:
    if url in fetched:
        return fetched[url]
    store = open_store(url)
    try:
        copy = _up_to_date(store)
    except OSError as error:
        raise UserError(
            f"Could not fetch {url} into {cache_folder()}: {error.strerror or error}. Make room, "
            "or set CLASSIFIERS_CACHE to another folder. What was fetched is kept."
        ) from error
    finally:
        store.close()
    fetched[url] = copy
    return copy


def _up_to_date(store: Store) -> Copy:
    home = home_of(outermost(store.url))
    with locked(home / "lock"):
        try:
            contents = survey(store)
        except Unreachable:
            if not (copy := latest_whole_copy(home, store.url)):
                raise
            logger.warning(
                f"The store is out of reach, so this is the copy of {store.url} that was fetched "
                "earlier. It may be out of date."
            )
            return hold(copy)
        for _ in range(_ATTEMPTS):
            if not (version := contents.version):
                return _fetch_unversioned(store, contents, home)
            copy, failure = Copy(home / version, contents.folder, contents.file), None
            drop_unused(home, but=copy.place)
            if whole_copy(copy.place, store.url) == copy:
                return hold(copy)
            try:
                sizes = _fetch(store, contents, copy.place)
            except (Unreachable, Refused) as error:
                raise type(error)(f"{error} What was fetched is kept.") from None
            except UserError as error:
                failure = error
            # A file that came in one transfer cannot be a mix of two versions.
            is_one_transfer = not failure and len(sizes) == 1 and _is_streamed(store, contents)
            if is_one_transfer or (latest := survey(store)) == contents:
                if failure:
                    raise failure
                return _finish(copy, sizes)
            logger.warning(f"{store.url} has changed while it was fetched. Fetching the new one.")
            contents = latest
    raise UserError(f"{store.url} keeps changing. Wait until it has been written.")


def _is_streamed(store: Store, contents: Survey) -> bool:
    name, stored = next(iter(contents.objects.items()))
    return stored.size < 0 or not store.has_ranges(contents.url_of(name))


def _fetch_unversioned(store: Store, contents: Survey, home: Path) -> Copy:
    """Only a transfer can tell whether such files have changed. Their digest is the version."""
    shutil.rmtree(incoming := home / "incoming", ignore_errors=True)
    sizes, digest = _fetch(store, contents, incoming), hashlib.sha256()
    for name in sorted(sizes):
        with open(incoming / FILES / name, "rb") as file:
            digest.update(os.fsencode(name) + hashlib.file_digest(file, "sha256").digest())
    copy = Copy(home / digest.hexdigest()[:16], contents.folder, contents.file)
    if whole_copy(copy.place, store.url) != copy:
        shutil.rmtree(copy.place, ignore_errors=True)
        incoming.rename(copy.place)
        _finish(copy, sizes)
    drop_unused(home, but=copy.place)
    return hold(copy)


def _fetch(store: Store, contents: Survey, place: Path) -> dict[str, int]:
    """Returns the size of each file."""
    (folder := path_in(place.parent, f"{place.name}/{FILES}")).mkdir(parents=True, exist_ok=True)

    def download_of(sizes: dict[str, int], journal: str) -> Download:
        urls = {name: contents.url_of(name) for name in sizes}
        return Download(store, urls, sizes, folder, path_in(place, journal))

    download = download_of({n: stored.size for n, stored in contents.objects.items()}, "journal")
    is_intact = None
    if INDEX_NAME in contents.objects:
        download.run(lambda name: _is_index(folder / name))
        catalog = read_index(folder / INDEX_NAME)
        require(
            len(catalog.checksums) and catalog.shards and INDEX_NAME not in catalog.shards,
            f"{contents.url_of(INDEX_NAME)} is not the index of a pack.",
        )
        download = download_of(catalog.shards, "shard-journal")
        is_intact = functools.partial(_is_intact, catalog, folder)
    total, missing = sum(download.sizes.values()), download.missing_bytes
    amount = f"{missing / 1e6:,.1f} MB" + (f" of {total / 1e6:,.1f}" if missing < total else "")
    amount = amount if min(download.sizes.values()) >= 0 else "of unknown size"
    logger.info(f"Fetching {store.url} ({amount}) into {place}")
    download.run(is_intact)
    return {name: (folder / name).stat().st_size for name in [*contents.objects, *download.sizes]}


def _finish(copy: Copy, sizes: dict[str, int]) -> Copy:
    seconds = int(copy.place.name[:7], 16) + 2**30
    for name in sizes:  # `fit` knows large files by their times, which must be alike anywhere
        os.utime(copy.place / FILES / name, (seconds, seconds))
    mark_whole(copy, sizes)
    return hold(copy)


def _is_index(file: Path) -> bool:
    try:
        read_index(file)
    except BadIndex as error:
        if error.__cause__ is None:  # it is whole, but of a later format
            raise
        return False
    return True


def _is_intact(catalog: Catalog, folder: Path, shard: str) -> bool:
    rows = np.flatnonzero(catalog.places[:, 0] == list(catalog.shards).index(shard))
    images = sorted(zip(catalog.places[rows, 1:].tolist(), catalog.checksums[rows].tolist()))
    with open(folder / shard, "rb") as file:
        return all(
            zlib.crc32(os.pread(file.fileno(), size, offset)) == checksum
            for (offset, size), checksum in images
        )
