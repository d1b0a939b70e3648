"""Loose images in a store, as a folder that `storage.py` lists and reads. Only `pack` does this."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from classifiers.data.images import budget, read_file
from classifiers.data.sources.archive import MAX_BYTES
from classifiers.data.sources.store import Missing, Object, Store
from classifiers.errors import UnreadableImage, UserError

if TYPE_CHECKING:
    from classifiers.data.sources.catalog import Catalog


class Mount:
    """`s3://bucket/a` has the path `/s3:/bucket/a`, which `os.path` leaves as it is.

    Attributes:
        failure: the store's first. The layouts pass over some errors, and would guess otherwise.
    """

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        self.failure: UserError | None = None
        scheme, _, rest = url.partition("://")
        self._top, self._scheme = f"/{scheme}:/", f"{scheme}://{'/' * rest.startswith('/')}"
        self.root = os.path.normpath(self._top + rest)
        self._listings: dict[str, dict[str, Object]] = {}

    def has(self, path: str) -> bool:
        return path.startswith(self._top)

    def with_urls(self, text: str) -> str:
        return text.replace(self._top, self._scheme)

    def children(self, path: str) -> dict[str, Object]:
        if (path := os.path.normpath(path)) not in self._listings:
            with self._noting():
                self._listings[path] = self.store.children(self.with_urls(path))
        return self._listings[path]

    def find(self, path: str) -> Object | None:
        folder, name = os.path.split(path := os.path.normpath(path))
        if f"{self.root}/".startswith(f"{path}/"):  # what is above the root may be closed, or huge
            with self._noting():
                return self.store.find(self.with_urls(path)) if self.has(path) else None
        return self.children(folder).get(name) if self.has(folder) else None

    def read(self, path: str, limit: int | None = None) -> bytes:
        if not (found := self.find(path)) or found.is_folder:
            raise UnreadableImage("No such object")
        if (size := min(found.size, limit or found.size)) > MAX_BYTES:
            raise UnreadableImage(f"it has {size:,} bytes, over the limit of {MAX_BYTES:,}")
        if size > budget.ALLOWANCE:
            budget.claim(budget.TOTAL)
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


class MountReader:
    """A catalog's images. A store that fails raises no `OSError`: the image is not at fault."""

    def __init__(self, mount: Mount, catalog: "Catalog") -> None:
        self._mount, self._catalog = mount, catalog

    def _path(self, row: int) -> str:
        name = os.fsdecode(self._catalog.name(row))
        return os.path.join(self._mount.path_of(self._catalog.base), name)

    def size(self, row: int) -> int:
        return found.size if (found := self._mount.find(self._path(row))) else 0

    def read(self, row: int) -> bytes:
        return (
            self._mount.read(path) if self._mount.has(path := self._path(row)) else read_file(path)
        )

    def locate(self, rows: object) -> None:
        return None
