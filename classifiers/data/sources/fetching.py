"""From a URL to a copy in this machine's cache.

Each version of a dataset has a folder of its own there, so that a new one never changes the files
of a run. A process that uses a copy holds a shared lock on it until it ends.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from detectron2.utils import comm

from classifiers.data.sources.catalog import Catalog
from classifiers.data.sources.download import Download
from classifiers.data.sources.index_cache import cache_folder
from classifiers.data.sources.index_file import BadIndex, read_index
from classifiers.data.sources.shards import INDEX_NAME
from classifiers.data.sources.store import Store, Unreachable, is_url
from classifiers.data.sources.survey import Survey, outermost, survey
from classifiers.device.distributed import gather_all, wait_for_all
from classifiers.errors import UserError, require
from classifiers.files import locked, write_json

logger = logging.getLogger(__name__)
_ATTEMPTS = 3  # at a dataset that changes meanwhile
_FILES, _IN_USE, _WHOLE = "files", "in-use", "whole.json"


class Copy(NamedTuple):
    """`place / _FILES` stands for the folder `url`."""

    place: Path
    url: str

    def local(self, url: str) -> str:
        return f"{self.place / _FILES}{url.removeprefix(self.url)}"


_held: dict[Copy, IO[bytes]] = {}
_fetched: ContextVar[dict[str, Copy] | None] = ContextVar("fetched", default=None)


@contextlib.contextmanager
def fetching_once() -> Iterator[None]:
    """Within it the store is asked once, and a URL keeps its version."""
    token = _fetched.set({} if _fetched.get() is None else _fetched.get())
    try:
        yield
    finally:
        _fetched.reset(token)


def local_copy(url: str) -> str:
    """The path that stands for `url`, which is fetched if need be."""
    return _copy_of(url).local(url)


def with_urls(text: str) -> str:
    """A path or a message, with the URL in the place of each copy."""
    for copy in list(_held):
        text = text.replace(copy.local(copy.url), copy.url)
    return text


def fetch_together(roots: Iterable[str]) -> None:
    """Leaves all ranks with the same version of each URL among `roots`. All must call it."""
    if comm.get_world_size() == 1 or not (urls := sorted(set(filter(is_url, roots)))):
        return
    wait_for_all()  # while they are still together
    for is_turn in (comm.get_local_rank() == 0, comm.get_local_rank() > 0):
        if is_turn:
            versions = tuple(_copy_of(url).place.name for url in urls)
        wait_for_all()
    require(
        len(set(gather_all(versions))) == 1,
        f"The job's processes have different versions of {' or '.join(urls)}: it changed as they "
        "fetched it, or a machine cannot reach the store. Run the same command again.",
    )


def home_of(url: str) -> Path:
    return cache_folder().absolute() / "stores" / hashlib.sha256(os.fsencode(url)).hexdigest()[:16]


def _copy_of(url: str) -> Copy:
    fetched = _fetched.get()
    if fetched and url in fetched:
        return fetched[url]
    store = Store(url)
    try:
        copy = _up_to_date(store)
    except OSError as error:
        raise UserError(
            f"Could not fetch {url} into {cache_folder()}: {error.strerror or error}. Make room, "
            "or set CLASSIFIERS_CACHE to another folder. What was fetched is kept."
        ) from error
    if fetched is not None:
        fetched[url] = copy
    return copy


def _up_to_date(store: Store) -> Copy:
    home = home_of(outermost(store.url))
    with locked(home / "lock"):
        try:
            found = survey(store)
        except Unreachable:
            if not (copy := _latest_whole(home)):
                raise
            logger.warning(
                f"The store is out of reach, so this is the copy of {store.url} that was fetched "
                "earlier. It may be out of date."
            )
            return _hold(copy)
        for _ in range(_ATTEMPTS):
            copy, failure = Copy(home / found.version, found.folder), None
            _drop_unused(home, but=copy.place)
            if _is_whole(copy.place):
                os.utime(copy.place / _WHOLE)
                return _hold(copy)
            try:
                sizes = _fetch(store, found, copy.place)
            except Unreachable as error:
                raise Unreachable(f"{error} What was fetched is kept.") from None
            except UserError as error:
                failure = error
            if (now := survey(store)) == found:
                if failure:
                    raise failure
                write_json(copy.place / _WHOLE, {"url": copy.url, "sizes": sizes})
                return _hold(copy)
            logger.warning(f"{store.url} has changed while it was fetched. Fetching the new one.")
            found = now
    raise UserError(f"{store.url} keeps changing. Wait until it has been written.")


def _fetch(store: Store, found: Survey, place: Path) -> dict[str, int]:
    (folder := place / _FILES).mkdir(parents=True, exist_ok=True)
    sizes = {name: own.size for name, own in found.objects.items()}
    download, is_intact = Download(store, found.folder, sizes, folder, place / "journal"), None
    if INDEX_NAME in sizes:
        download.run(lambda name: _is_index(folder / name))
        catalog = read_index(folder / INDEX_NAME)
        require(len(catalog.checksums), f"{store.url}/{INDEX_NAME} is not the index of a pack.")
        download = Download(store, found.folder, catalog.shards, folder, place / "shard-journal")
        sizes, is_intact = sizes | catalog.shards, functools.partial(_is_intact, catalog, folder)
    total, missing = sum(download.sizes.values()), download.missing_bytes
    amount = f"{missing / 1e6:,.1f} MB" + (f" of {total / 1e6:,.1f}" if missing < total else "")
    logger.info(f"Fetching {store.url} ({amount}) into {place}")
    download.run(is_intact)
    for name in sizes:  # `fit` knows large files by their times, which must be alike anywhere
        os.utime(folder / name, (seconds := int(found.version[:7], 16) + 2**30, seconds))
    return sizes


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


def _is_whole(place: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        sizes = json.loads((place / _WHOLE).read_bytes())["sizes"]
        return all((place / _FILES / name).stat().st_size == size for name, size in sizes.items())
    return False


def _latest_whole(home: Path) -> Copy | None:
    notes = [note for note in home.glob(f"*/{_WHOLE}") if _is_whole(note.parent)]
    note = max(notes, key=os.path.getmtime, default=None)
    return Copy(note.parent, json.loads(note.read_bytes())["url"]) if note else None


def _hold(copy: Copy) -> Copy:
    if copy not in _held:
        _held[copy] = open(copy.place / _IN_USE, "a+b")  # noqa: SIM115
        with contextlib.suppress(OSError):  # with no locks, no copy is ever dropped
            fcntl.flock(_held[copy], fcntl.LOCK_SH)
    return copy


def _drop_unused(home: Path, but: Path) -> None:
    for place in set(filter(Path.is_dir, home.iterdir())) - {but, *(own.place for own in _held)}:
        with contextlib.suppress(OSError), open(place / _IN_USE, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(place)
