"""Class folders, with or without split folders above them."""

import os

from classifiers.data.sources.catalog import TRAIN, CatalogBuilder, split_in_name, split_named
from classifiers.data.sources.walk import Entries, find_images, list_folder
from classifiers.errors import require, some_of


def find_splits(root: str, entries: Entries) -> dict[int, str]:
    """The split folders, by split. Empty if the folders are classes, even one named "train"."""
    named = [name for name in entries.folders if split_named(name) is not None]
    if not named:  # `training_set` and `test_set`, if they come as a pair
        named = [name for name in entries.folders if split_in_name(name) is not None]
        kinds = list(map(split_in_name, named))
        if TRAIN not in kinds or not 1 < len(kinds) == len(set(kinds)):
            return {}
    others = [name for name in entries.folders if name not in named]

    def looks_like_class(name: str) -> bool:
        inside = list_folder(os.path.join(root, name))
        return len(inside.images) > len(inside.folders)

    if all(map(looks_like_class, named)) and any(map(looks_like_class, others)):
        return {}
    splits = {split: name for name in named if (split := split_in_name(name)) is not None}
    require(
        len(splits) == len(named),
        f"{root} has two folders for the same split, among {some_of(named)}. Keep one of them.",
    )
    return splits


def add_class_folders(
    builder: CatalogBuilder, folder: str, entries: Entries, split: int = TRAIN
) -> None:
    """Adds each subfolder of `folder`, with all that is nested in it, as a class."""
    path = os.path.join(builder.base, folder)
    empty = []
    for name in entries.folders:
        images = find_images(builder.base, f"{folder}/{name}" if folder else name, builder.watch)
        builder.add(images, name, split)
        if not images:
            empty.append(name)
    if empty:
        builder.warnings.append(f"Empty class folders in {path} are left out: {some_of(empty)}.")
    if entries.images:
        builder.warnings.append(
            f"Images that lie in {path} itself have no class and are left out: "
            f"{some_of(entries.images, 3)}."
        )
