"""Uploads a pack to an object store while it is being written."""

import contextlib
import itertools
import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.index.catalog import SPLITS, Catalog
from classifiers.data.index.index_file import write_index
from classifiers.data.packing.ownership import files_of_pack, unfinished_shards
from classifiers.data.storage.pack import INDEX_NAME, STAGING_NAME, staging_in
from classifiers.data.storage.remote.copies import home_of
from classifiers.data.storage.remote.store import Store
from classifiers.outputs import EARLIER
from classifiers.utils.errors import UserError, require
from classifiers.utils.links import is_link
from classifiers.utils.urls import is_url, is_within

logger = logging.getLogger(__name__)
_SHARD = re.compile(rf"({'|'.join(SPLITS)}|all)-\d{{6}}\.tar")
INSIDE = "{} is inside the dataset, and would be read as a class. Choose another place."
EXISTS = "{} already exists. Choose a new or empty folder, or add --overwrite."


class StoreTarget:
    """A URL to which a pack is written. Only one shard at a time is on the local disk.

    An earlier pack at the URL stays complete until all new shards have been uploaded. Its index is
    then deleted first, so that no reader ever sees a mix of old and new shards.
    """

    def __init__(self, url: str, dataset: ImageDataset, overwrite: bool) -> None:
        self.url, self.store, self._local = url, Store(url), home_of(f"packing {url}")
        self._staging_url, self._token = f"{url}/{STAGING_NAME}", secrets.token_hex(8).encode()
        self._sent: set[str] = set()
        self._refuse_inputs(dataset)
        listing, existing = self.store.children(url), None
        if not listing:
            existing = self.store.find(url)
        is_unfinished = STAGING_NAME in listing and INDEX_NAME not in listing
        require(
            (overwrite or is_unfinished or not listing) and (not existing or existing.is_folder),
            EXISTS.format(url),
        )
        names = [name for name in listing if name == INDEX_NAME or _SHARD.fullmatch(name)]
        self._sizes = {name: listing[name].size for name in names}  # of files named like a pack's
        self._is_unfinished, self._is_replacing = is_unfinished, bool(names)
        self._overwrite = overwrite

    def _refuse_inputs(self, dataset: ImageDataset) -> None:
        """Refuses a target that would add to the source dataset or overwrite it.

        The driver's paths are compared, because s3:// and s3a:// name the same place.
        """
        if not is_url(dataset.root) or is_link(dataset.root):
            return
        if type((source := Store(dataset.root)).fs) is not type(self.store.fs):
            return
        target, root = self.store.key(self.url), source.key(dataset.root)
        images = filter(is_url, dataset.catalog.image_files())
        folders = map(source.key, set(map(os.path.dirname, images)))
        inside = [root, *(folder for folder in folders if not is_within(root, folder))]
        require(not any(is_within(target, folder) for folder in inside), INSIDE.format(self.url))
        require(
            not (is_within(root, target) and _SHARD.fullmatch(root[len(target) + 1 :])),
            f"Writing would delete {dataset.root}, an input. Choose another place.",
        )

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Claims the URL, and yields the local folder in which shards are written."""
        with staging_in(self._local, self.url) as self._folder:
            self._old_files = self._earlier_files()
            (mark := self._folder / "owner").write_bytes(self._token)
            self.store.upload(mark, f"{self._staging_url}/owner")
            yield self._folder

    def _read_start(self, name: str, count: int) -> bytes:
        return self.store.read(f"{self.url}/{name}", 0, count)

    def _earlier_files(self) -> set[str]:
        """Returns the files of the earlier pack at this URL, whether it was finished or not."""
        names = set[str]()
        if self._is_unfinished:
            names = unfinished_shards(self._sizes, self._read_start)
        elif INDEX_NAME in self._sizes:
            index = self._folder / "earlier.index"
            index.write_bytes(self.store.read(f"{self.url}/{INDEX_NAME}"))
            names = files_of_pack(index, self._sizes, self._read_start)
        for name in () if self._overwrite else self._sizes.keys() - names:
            raise UserError(
                f"{self.url}/{name} already exists, and this command did not write it. Choose "
                "another place, or add --overwrite."
            )
        return names

    def take(self, finished: Iterable[str]) -> None:
        """Uploads the finished shards that were not uploaded yet, and deletes them locally."""
        for name in set(finished) - self._sent:
            self._require_alone()
            folder = self._staging_url if self._is_replacing else self.url
            self.store.upload(self._folder / name, f"{folder}/{name}")
            (self._folder / name).unlink()
            self._sent.add(name)

    def publish(self, packed: Catalog) -> None:
        """Uploads the remaining shards, replaces any earlier pack, and writes the index last."""
        self.take(packed.shards)
        write_index(index := self._folder / INDEX_NAME, packed)
        self._require_alone()
        if self._is_replacing:
            others = self._sizes.keys() - self._old_files
            self._set_aside([name for name in (INDEX_NAME, *packed.shards) if name in others])
            for name in (INDEX_NAME, *self._old_files):
                self.store.remove(f"{self.url}/{name}")
            for name in packed.shards:
                self.store.move(f"{self._staging_url}/{name}", f"{self.url}/{name}")
        self.store.upload(index, f"{self.url}/{INDEX_NAME}")
        self.store.remove_folder(self._staging_url)

    def _set_aside(self, names: list[str]) -> None:
        """Moves the files called `names` into a new folder, earlier/N, and logs that."""
        if not names:
            return
        numbered = (f"{self.url}/{EARLIER}/{number}" for number in itertools.count(1))
        folder = next(url for url in numbered if not self.store.children(url))
        for name in names:
            self.store.move(f"{self.url}/{name}", f"{folder}/{name}")
        logger.info(f"Set aside the earlier {', '.join(names)} in {folder}")

    def _require_alone(self) -> None:
        """Stops if another process has claimed the URL. With no locks, the latest claim wins."""
        mark = f"{self._staging_url}/owner"
        require(
            self.store.find(mark) and self.store.read(mark) == self._token,
            f"Another process is packing into {self.url}.",
        )
