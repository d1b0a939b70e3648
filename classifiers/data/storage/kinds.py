"""The registry of the kinds of storage on this machine.

A remote `Mount` is not among them, since it is used only when `DatasetOpener` is asked for one.
"""

from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.storage.base import Storage
from classifiers.data.storage.folder import FolderStorage
from classifiers.data.storage.pack import PackStorage
from classifiers.data.storage.shards import ShardStorage
from classifiers.data.storage.zip_storage import ZipStorage

# The first that matches is used. Whatever none of them matches is an ordinary folder.
STORAGE_KINDS: tuple[type[Storage], ...] = (PackStorage, ShardStorage, ZipStorage)


def storage_at(path: str, options: ReadOptions | None = None) -> Storage:
    """The storage in which `path` is listed and read. `options` decode an archive's names."""
    matches = (kind.at_path(path, options or ReadOptions()) for kind in STORAGE_KINDS)
    return next(filter(None, matches), FolderStorage())


def storage_of(catalog: Catalog) -> Storage:
    """The storage from which a catalog's images are read."""
    matches = (kind.of_catalog(catalog) for kind in STORAGE_KINDS)
    return next(filter(None, matches), FolderStorage())
