"""Loose images in a store, presented as a folder. Only `classifiers pack` reads them so."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import IO

from classifiers.data.images import budget
from classifiers.data.index.catalog import Catalog
from classifiers.data.limits import MAX_MEMBER_BYTES
from classifiers.data.storage.base import ImageReader
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.storage.remote.refusals import Missing
from classifiers.data.storage.remote.store import Object
from classifiers.data.storage.remote.web import open_store
from classifiers.runtime.images import memory
from classifiers.utils.errors import UnreadableImage, UserError


class Mount(FolderStorage):
    """`s3://bucket/a` has the path `/s3:/bucket/a`, which `os.path` leaves as it is.

    Attributes:
        failure: the store's first. The layouts pass over some errors, and would guess otherwise.
    """

    is_remote = True

    def __init__(self, url: str) -> None:
        self.store = open_store(url)
        self.failure: UserError | None = None
        scheme, _, rest = self.store.address.partition("://")
        self._top, self._scheme = f"/{scheme}:/", f"{scheme}://{'/' * rest.startswith('/')}"
        self.root = os.path.normpath(self._top + rest)
        self._listings: dict[str, dict[str, Object]] = {}

    def has(self, path: str) -> bool:
        return path.startswith(self._top)

    def with_urls(self, text: str) -> str:
        return text.replace(self._top, self._scheme)

    def _listing(self, path: str) -> dict[str, Object]:
        if (path := os.path.normpath(path)) not in self._listings:
            with self._noting():
                self._listings[path] = self.store.children(self.with_urls(path))
        return self._listings[path]

    def find(self, path: str) -> Object | None:
        folder, name = os.path.split(path := os.path.normpath(path))
        if f"{self.root}/".startswith(f"{path}/"):  # what is above the root may be closed, or huge
            with self._noting():
                return self.store.find(self.with_urls(path)) if self.has(path) else None
        return self._listing(folder).get(name) if self.has(folder) else None

    def is_folder(self, path: str) -> bool:
        if not self.has(path):
            return super().is_folder(path)
        return bool((stored := self.find(path)) and stored.is_folder)

    def is_file(self, path: str) -> bool:
        if not self.has(path):
            return super().is_file(path)
        return bool((stored := self.find(path)) and not stored.is_folder)

    def children(self, folder: str) -> Iterator[tuple[str, bool | None]]:
        if not self.has(folder):
            return super().children(folder)
        return ((name, stored.is_folder) for name, stored in self._listing(folder).items())

    def file_size(self, path: str) -> int:
        if not self.has(path):
            return super().file_size(path)
        return stored.size if (stored := self.find(path)) else 0

    def read(self, path: str) -> bytes:
        return self._download(path) if self.has(path) else super().read(path)

    def read_start(self, path: str, size: int) -> bytes:
        return self._download(path, size) if self.has(path) else super().read_start(path, size)

    def open_file(self, path: str) -> IO[bytes]:
        return io.BytesIO(self._download(path)) if self.has(path) else super().open_file(path)

    def image_reader(self, catalog: Catalog) -> ImageReader:
        return MountReader(self, catalog)

    def _download(self, path: str, limit: int | None = None) -> bytes:
        if not (stored := self.find(path)) or stored.is_folder:
            raise UnreadableImage("No such object")
        if (size := min(stored.size, limit or stored.size)) > MAX_MEMBER_BYTES:
            raise UnreadableImage(f"it has {size:,} bytes, over the limit of {MAX_MEMBER_BYTES:,}")
        if size > memory.ALLOWANCE:
            memory.claim(budget.TOTAL)
        with self._noting():
            url = self.with_urls(os.path.normpath(path))
            return self.store.read(url, *(0, size) if limit else ()) if size else b""

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Missing:
            raise UnreadableImage("No such object") from None
        except UserError as error:
            self.failure = self.failure or error
            raise

    def path_of(self, url: str) -> str:
        return self._top + url.removeprefix(self._scheme)


class MountReader(ImageReader):
    """A catalog's images. A store that fails raises no `OSError`: the image is not at fault."""

    def __init__(self, mount: Mount, catalog: Catalog) -> None:
        self._mount, self._catalog = mount, catalog

    def _path(self, row: int) -> str:
        name = os.fsdecode(self._catalog.name(row))
        return os.path.join(self._mount.path_of(self._catalog.base), name)

    def size(self, row: int) -> int:
        return stored.size if (stored := self._mount.find(self._path(row))) else 0

    def read(self, row: int) -> bytes:
        return self._mount.read(self._path(row))
