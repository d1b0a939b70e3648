"""Recognising folders such as `train` and `val`, which hold a dataset's splits."""

import os

from classifiers.data.index.catalog import TRAIN, VAL, dev_is_a_split, split_in_name, split_named
from classifiers.data.layouts.builder import ScanBuilder
from classifiers.data.layouts.table_files import is_likely_table, table_names
from classifiers.data.storage.base import Storage
from classifiers.data.storage.walk import Entries, holds_images, list_folder
from classifiers.utils.errors import require, some_of


def find_splits(
    storage: Storage, root: str, entries: Entries, labelled_flat: bool = False
) -> dict[int, str]:
    """Returns the folder of each split. It is empty if the folders are classes, even one named
    `train`.

    `labelled_flat` says that images have labels even without class folders, as with a pattern.
    """
    named = [name for name in entries.folders if split_named(name, dev=False) is not None]
    dev = _find_dev(storage, root, entries, labelled_flat)
    if not named:  # `training_set` and `test_set`, if they come as a pair
        named = [name for name in entries.folders if split_in_name(name) is not None]
        kinds = list(map(split_in_name, named + dev))
        if TRAIN not in kinds or not 1 < len(kinds) == len(set(kinds)):
            return {}
    others = [name for name in entries.folders if name not in named + dev]

    def looks_like_class(name: str) -> bool:
        inside = list_folder(storage, os.path.join(root, name))
        return len(inside.images) > len(inside.folders)

    if all(map(looks_like_class, named)) and any(map(looks_like_class, others)):
        return {}
    splits = {split: name for name in named if (split := split_in_name(name)) is not None}
    require(
        len(splits) == len(named),
        f"{root} has two folders for the same split, among {some_of(named)}. Keep one of them.",
    )
    return splits | {VAL: dev[0]} if dev and TRAIN in splits else splits


def _find_dev(storage: Storage, root: str, entries: Entries, labelled_flat: bool) -> list[str]:
    """The folder `dev`, if it has labelled images. Otherwise it is a class, or not data at all."""
    if not dev_is_a_split(entries.folders):
        return []
    name = min((n for n in entries.folders if split_in_name(n, dev=True) == VAL), key=len)
    inside = list_folder(storage, path := os.path.join(root, name))
    if any(file.endswith(".tar") for file in inside.others):
        return [name]
    has_list = any(map(is_likely_table, table_names(inside))) or any(
        split_in_name(file, dev=True) == VAL for file in table_names(entries)
    )
    is_labelled = labelled_flat or has_list or len(inside.folders) >= len(inside.images)
    return [name] if is_labelled and holds_images(storage, path) else []


def has_class_folders(builder: ScanBuilder, folder: str) -> bool:
    builder.watch(path := os.path.join(builder.base, folder))
    entries = list_folder(builder.storage, path)
    names = [name.lower() for name in entries.folders]
    return bool(names) and names not in (["images"], [os.path.basename(folder).lower()])
