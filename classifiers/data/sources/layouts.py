"""Recognising what kind of dataset a root is."""

import os

from classifiers.data.sources.catalog import Catalog, CatalogBuilder
from classifiers.data.sources.folders import add_class_folders, find_splits
from classifiers.data.sources.walk import list_folder
from classifiers.errors import require


def scan(root: str) -> Catalog:
    builder = CatalogBuilder(root)
    entries = list_folder(root)
    splits = find_splits(root, entries)
    for split, name in splits.items():
        add_class_folders(builder, name, list_folder(os.path.join(root, name)), split)
    if not splits:
        add_class_folders(builder, "", entries)
    require(len(builder), f"No images in class folders were found in {root}.")
    return builder.build("class folders")
