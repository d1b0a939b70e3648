"""The catalog builder that layouts use. It knows the storage, and notes what was read from it."""

from classifiers.data.index.catalog import CatalogBuilder
from classifiers.data.storage.base import Storage
from classifiers.data.storage.stamps import stamp
from classifiers.data.storage.walk import find_images
from classifiers.data.storage.zip_archive import archive_file


class ScanBuilder(CatalogBuilder):
    """Collects the images that a layout finds below the folder `base` of `storage`."""

    def __init__(self, storage: Storage, base: str) -> None:
        super().__init__(base)
        self.storage = storage
        self.other_files: list[str] = []  # that `images_below` has come across

    def watch(self, path: str) -> None:
        """Makes the cached catalog expire when `path` changes. Call it before reading `path`."""
        path = archive_file(path) or path
        self.watched.setdefault(path, stamp(path))

    def images_below(self, folder: str) -> list[str]:
        """The images in `base/folder` at any depth, as paths from `base`."""
        return find_images(self.storage, self.base, folder, self.watch, others=self.other_files)
