"""Writing a pack into an object store."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from classifiers.data.sources import ImageDataset
from classifiers.data.sources.catalog import SPLITS, Catalog
from classifiers.data.sources.fetching import home_of
from classifiers.data.sources.index_file import write_index
from classifiers.data.sources.shards import INDEX_NAME, STAGING_NAME, staging_in
from classifiers.data.sources.store import Store, is_url, is_within
from classifiers.errors import require
from classifiers.outputs import is_ours

_SHARD = re.compile(rf"({'|'.join(SPLITS)}|all)-\d{{6}}\.tar")
INSIDE = "{} is inside the dataset, and would pass for a class. Choose another place."
EXISTS = "{} already exists. Choose a new or empty folder, or add --overwrite."


class StoreTarget:
    """Only one shard at a time is on the local disk. An earlier pack stays whole until the new
    shards are all in the store, and has lost its index before any of them takes its place."""

    def __init__(self, url: str, dataset: ImageDataset, overwrite: bool) -> None:
        self.url, self.store, self._local = url, Store(url), home_of(f"packing {url}")
        self._aside, self._token = f"{url}/{STAGING_NAME}", secrets.token_hex(8).encode()
        self._sent: set[str] = set()
        self._refuse_inputs(dataset)
        listing, itself = self.store.children(url), None
        if not listing:
            itself = self.store.find(url)
        is_unfinished = STAGING_NAME in listing and INDEX_NAME not in listing
        require(
            (overwrite or is_unfinished or not listing) and (not itself or itself.is_folder),
            EXISTS.format(url),
        )
        self._old = {name: listing[name].size for name in filter(_SHARD.fullmatch, listing)}
        self._is_replacing, self._overwrite = bool(self._old or INDEX_NAME in listing), overwrite

    def _refuse_inputs(self, dataset: ImageDataset) -> None:
        """By the driver's names, since s3:// and s3a:// are one place."""
        if not is_url(dataset.root) or type((source := Store(dataset.root)).fs) is not type(
            self.store.fs
        ):
            return
        own, root = self.store.key(self.url), source.key(dataset.root)
        images = filter(is_url, dataset.catalog.image_files())
        folders = map(source.key, set(map(os.path.dirname, images)))
        inside = [root, *(folder for folder in folders if not is_within(root, folder))]
        require(not any(is_within(own, folder) for folder in inside), INSIDE.format(self.url))
        require(
            not (is_within(root, own) and _SHARD.fullmatch(root[len(own) + 1 :])),
            f"Writing would delete {dataset.root}, an input. Choose another place.",
        )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        with staging_in(self._local, self.url) as self._folder:
            self._old = {
                name: size for name, size in self._old.items() if self._is_ours(name, size)
            }
            (mark := self._folder / "owner").write_bytes(self._token)
            self.store.upload(mark, f"{self._aside}/owner")
            yield self._folder

    def _is_ours(self, name: str, size: int) -> bool:
        url, start = f"{self.url}/{name}", self._folder / "start"
        start.write_bytes(self.store.read(url, 0, min(size, 512)) if size > 0 else b"")
        is_own = size <= 0 or is_ours(start, "shard")
        require(
            is_own or self._overwrite,
            f"{url} already exists, and this command did not write it. Choose another place, or "
            "add --overwrite.",
        )
        return is_own

    def take(self, finished: Iterable[str]) -> None:
        """Uploads the shards that it has not had yet."""
        for name in set(finished) - self._sent:
            self._require_alone()
            folder = self._aside if self._is_replacing else self.url
            self.store.upload(self._folder / name, f"{folder}/{name}")
            (self._folder / name).unlink()
            self._sent.add(name)

    def publish(self, packed: Catalog) -> None:
        self.take(packed.shards)
        write_index(index := self._folder / INDEX_NAME, packed)
        self._require_alone()
        if self._is_replacing:
            for name in (INDEX_NAME, *self._old):
                self.store.remove(f"{self.url}/{name}")
            for name in packed.shards:
                self.store.move(f"{self._aside}/{name}", f"{self.url}/{name}")
        self.store.upload(index, f"{self.url}/{INDEX_NAME}")
        self.store.remove_folder(self._aside)

    def _require_alone(self) -> None:
        """A store has no locks, so of two machines the one that started later goes on."""
        mark = f"{self._aside}/owner"
        require(
            self.store.find(mark) and self.store.read(mark) == self._token,
            f"Another process is packing into {self.url}.",
        )
