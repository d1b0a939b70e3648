"""A dataset's root, with the findings about it that several layouts share."""

import functools
import os
from itertools import islice
from typing import NamedTuple

from classifiers.data.index.read_options import ReadOptions
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.published import KAGGLE_IMAGES, is_food101
from classifiers.data.layouts.split_folders import find_splits
from classifiers.data.layouts.table_files import table_names
from classifiers.data.layouts.table_search import find_tables
from classifiers.data.storage.base import Storage
from classifiers.data.storage.walk import Entries, holds_images, list_folder
from classifiers.utils.errors import UserError


class Unwrapped(NamedTuple):
    """The folder in which the dataset really starts."""

    folder: str
    entries: Entries


class DatasetRoot:
    """What a layout is given to detect a dataset in. Each finding is made once, on first use.

    Attributes:
        builder: collects the images. Its `base` is the folder that their names start from.
        is_trial: whether the catalog will only be described, so that no image need be copied.
        rejected_tables: why each file that looked like a table of labels is not read as one.
    """

    def __init__(
        self, storage: Storage, path: str, options: ReadOptions, is_trial: bool = False
    ) -> None:
        self.storage, self.path, self.options, self.is_trial = storage, path, options, is_trial
        self.is_file = storage.is_file(path)
        self.builder = ScanBuilder(storage, os.path.dirname(path) if self.is_file else path)
        self.rejected_tables: list[UserError] = []

    def start_reading(self) -> None:
        """Gives the next layout a builder of its own. What was looked at so far stays watched."""
        earlier, self.builder = self.builder, ScanBuilder(self.storage, self.builder.base)
        self.builder.watched, self.builder.multi_label = earlier.watched, self.options.says_several

    @functools.cached_property
    def unwrapped(self) -> Unwrapped:
        """Steps into any lone folders around the dataset, and moves `builder.base` there."""
        self.rejected_tables += _unwrap(self.builder, self.options)
        return Unwrapped(self.builder.base, list_folder(self.storage, self.builder.base))

    @functools.cached_property
    def splits(self) -> dict[int, str]:
        """The folder of each split. Empty if the dataset has no split folders."""
        has_pattern = self.options.label_pattern is not None
        return find_splits(self.storage, *self.unwrapped, labelled_flat=has_pattern)

    @functools.cached_property
    def kaggle_splits(self) -> dict[int, str] | None:
        """As `splits`, for Kaggle's copy of ImageNet. None for any other dataset."""
        images = os.path.join(self.unwrapped.folder, KAGGLE_IMAGES)
        if not self.storage.is_folder(images):
            return None
        self.builder.watch(images)
        splits = find_splits(self.storage, images, list_folder(self.storage, images))
        return {split: f"{KAGGLE_IMAGES}/{name}" for split, name in splits.items()}


def _unwrap(builder: ScanBuilder, options: ReadOptions) -> list[UserError]:
    """Steps into the lone folder that unpacking an archive leaves around a dataset.

    Returns why the tables on the way are not the labels.
    """
    failures: list[UserError] = []
    for _ in range(4):
        builder.watch(base := builder.base)
        entries = list_folder(builder.storage, base)
        is_known = is_food101(builder.storage, base) or builder.storage.is_folder(
            os.path.join(base, KAGGLE_IMAGES)
        )
        if is_known or entries.images or find_splits(builder.storage, base, entries):
            break
        paths = [os.path.join(base, name) for name in entries.folders]
        if len(paths) > 1:  # such as images/ beside annotations/
            paths = list(islice((path for path in paths if holds_images(builder.storage, path)), 2))
        if len(paths) != 1:
            break
        builder.watch(paths[0])
        inside = list_folder(builder.storage, paths[0])
        has_lists = table_names(inside) or any(name.endswith(".tar") for name in inside.others)
        is_class = inside.images and len(inside.folders) < 2 and not has_lists
        if is_class or not (inside.folders or has_lists):
            break
        if options.layout in ("auto", "table") and not options.label_pattern:
            search = find_tables(ScanBuilder(builder.storage, base), entries, options)
            is_last = table_names(entries) and not _has_table_files(
                builder.storage, paths[0], inside
            )
            if search.tables or (options.asks_for_table and is_last):
                break
            failures += search.failures
        builder.base = paths[0]
    return failures


def _has_table_files(storage: Storage, folder: str, entries: Entries) -> bool:
    splits = find_splits(storage, folder, entries).values()
    below = (list_folder(storage, os.path.join(folder, name)) for name in splits)
    return any(map(table_names, [entries, *below]))
