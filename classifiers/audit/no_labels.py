"""Opens the dataset to be checked, which may be a folder of images without labels."""

import os
from typing import Any

from classifiers.data.datasets.image_dataset import ImageDataset
from classifiers.data.datasets.opening import DatasetOpener
from classifiers.data.index.ambiguity import Ambiguous, UnlabelledImages
from classifiers.data.index.catalog import Catalog
from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.storage.kinds import storage_at
from classifiers.data.storage.remote.copies import with_urls
from classifiers.data.storage.walk import find_images
from classifiers.utils.errors import UserError, require, some_of

_KEYS_WITHOUT_LABELS = {"encoding", "zip_encoding", "intensity_range"}


def open_for_check(root: str, no_labels: bool, keys: dict[str, Any]) -> ImageDataset:
    """Returns all images of `root`. If they have no labels, the dataset has no classes.

    Without `no_labels`, that happens only if nothing could be the labels, and no key asks for any.
    """
    label_keys = sorted(keys.keys() - _KEYS_WITHOUT_LABELS)
    if no_labels:
        require(not label_keys, f"Images without labels have no use for {some_of(label_keys)}.")
    else:
        try:
            return ImageDataset(root, "all", **keys)
        except UserError as error:
            cause = error.__cause__ or error  # a remote dataset's error wraps the scan's
            if label_keys or not isinstance(cause, Ambiguous):
                raise
            if cause.choices or not isinstance(cause, UnlabelledImages):
                hint = "To check the images without labels, add --no-labels (no_labels=True)."
                raise UserError(f"{error}\n{hint}") from error
    return ImageDataset(root, "all", holdout=0, opener=_ImagesOnly(), **keys)


class _ImagesOnly(DatasetOpener):
    """Lists every image below a root, and gives each an empty set of labels."""

    def open_catalog(
        self,
        root: str | os.PathLike[str],
        download: bool = False,
        options: ReadOptions | None = None,
        group_pattern: str | None = None,
    ) -> Catalog:
        path = self.local_path(root)
        storage = storage_at(path, options)
        require(storage.is_folder(path), f"{with_urls(path)} is not a folder or a zip archive.")
        builder = ScanBuilder(storage, path)
        builder.multi_label = True
        builder.add(find_images(storage, path, "", builder.watch), ())
        require(len(builder), f"There are no images in {with_urls(path)}.")
        return storage.add_places(builder.build("no labels"))
