"""Recognising what kind of dataset a root is. docs/data.md lists the layouts."""

import os
from itertools import islice

from classifiers.data.sources.catalog import SPLITS, TEST, TRAIN, Catalog, CatalogBuilder
from classifiers.data.sources.folders import add_class_folders, find_splits
from classifiers.data.sources.listed import add_table, find_tables, table_names
from classifiers.data.sources.locate import Locator
from classifiers.data.sources.options import ReadOptions
from classifiers.data.sources.published import (
    KAGGLE_IMAGES,
    add_flat_split,
    add_food101,
    is_food101,
)
from classifiers.data.sources.shards import add_shards, find_shards, open_pack
from classifiers.data.sources.table import read_table
from classifiers.data.sources.walk import IMAGE_SUFFIXES, Entries, holds_images, list_folder
from classifiers.errors import UserError, require, some_of

_HOW_TO_LABEL = (
    "Put the images in one folder for each class, or add a table beside them, such as labels.csv "
    "with the columns path,label."
)
_NOT_TABLES = {
    (".zip", ".gz", ".tgz", ".7z", ".rar"): "is an archive. Unpack it, and give the folder.",
    (".xlsx", ".xls", ".ods", ".numbers"): "is a spreadsheet. Save it as CSV.",
    IMAGE_SUFFIXES: "is one image. Give the folder of the dataset.",
}


def scan(root: str, options: ReadOptions) -> Catalog:
    if os.path.isfile(root):
        return _scan_file(root)
    builder = CatalogBuilder(root)
    entries = _unwrap(builder)
    if pack := open_pack(builder.base):
        return pack
    if shards := find_shards(builder, entries, find_splits(builder.base, entries)):
        add_shards(builder, shards)
        layout = "WebDataset shards"
    elif is_food101(builder.base):
        add_food101(builder)
        layout = "Food-101 layout"
    elif os.path.isdir(images := os.path.join(builder.base, KAGGLE_IMAGES)):
        builder.watch(images)
        splits = find_splits(images, list_folder(images))
        layout = _add_splits(builder, {n: f"{KAGGLE_IMAGES}/{name}" for n, name in splits.items()})
    else:
        layout = _add_folders_or_tables(builder, entries)
    if not len(builder):
        raise UserError(next(iter(builder.problems.values()), f"There are no images in {root}."))
    return builder.build(layout)


def _scan_file(file: str) -> Catalog:
    for suffixes, advice in _NOT_TABLES.items():
        require(not file.lower().endswith(suffixes), f"{file} {advice}")
    builder = CatalogBuilder(os.path.dirname(file))
    if file.endswith(".tar"):
        add_shards(builder, {os.path.basename(file): TRAIN})
        require(len(builder), f"{file} holds no images.")
        return builder.build("a WebDataset shard")
    builder.watch(file)
    add_table(builder, Locator(builder, read_table(file)), by_name=False)
    require(len(builder), f"{file} lists no labelled images.")
    return builder.build("a table")


def _unwrap(builder: CatalogBuilder) -> Entries:
    """Steps into the lone folder that unpacking an archive leaves around a dataset."""
    for _ in range(4):
        builder.watch(base := builder.base)
        entries = list_folder(base)
        is_known = is_food101(base) or os.path.isdir(os.path.join(base, KAGGLE_IMAGES))
        if is_known or entries.images or find_splits(base, entries):
            break
        paths = [os.path.join(base, name) for name in entries.folders]
        if len(paths) > 1:  # such as images/ beside annotations/
            paths = list(islice(filter(holds_images, paths), 2))
        if len(paths) != 1:
            break
        builder.watch(paths[0])
        inside = list_folder(paths[0])
        has_lists = table_names(inside) or any(name.endswith(".tar") for name in inside.others)
        is_class = inside.images and len(inside.folders) < 2 and not has_lists
        if is_class or not (inside.folders or has_lists) or _has_tables(base, entries):
            break
        builder.base = paths[0]
    return list_folder(builder.base)


def _has_tables(base: str, entries: Entries) -> bool:
    return bool(find_tables(CatalogBuilder(base), entries, may_have_class_folders=True))


def _add_folders_or_tables(builder: CatalogBuilder, entries: Entries) -> str:
    splits = find_splits(builder.base, entries)
    labelled = [name for name in splits.values() if _has_class_folders(builder, name)]
    if labelled and (TRAIN not in splits or splits[TRAIN] in labelled):
        others = [name for name in entries.folders if name not in splits.values()]
        if unused := [name for name in others if holds_images(os.path.join(builder.base, name))]:
            builder.warnings.append(
                f"Folders not named as a split are left out: {some_of(unused)}."
            )
        return _add_splits(builder, splits)
    may_have_class_folders = not splits and len(entries.folders) > 1
    if tables := find_tables(builder, entries, may_have_class_folders):
        for table in tables:
            add_table(builder, table)
        return "the table " + " and ".join(os.path.basename(found.table.file) for found in tables)
    if splits:
        return _add_splits(builder, splits)
    add_class_folders(builder, "", entries)
    require(
        len(builder) or not entries.images,
        f"{builder.base} is a flat folder of images with no labels. {_HOW_TO_LABEL}",
    )
    return "class folders"


def _has_class_folders(builder: CatalogBuilder, folder: str) -> bool:
    builder.watch(path := os.path.join(builder.base, folder))
    entries = list_folder(path)
    return bool(entries.folders) and entries.folders not in (["images"], [os.path.basename(folder)])


def _add_splits(builder: CatalogBuilder, splits: dict[int, str]) -> str:
    layout = "class folders"
    for split, folder in sorted(splits.items()):
        builder.watch(path := os.path.join(builder.base, folder))
        entries, before = list_folder(path), len(builder)
        has_classes = _has_class_folders(builder, folder)
        if has_classes:
            add_class_folders(builder, folder, entries, split)
        elif entries.folders:  # `val/images/`
            folder = f"{folder}/{entries.folders[0]}"
            builder.watch(path := os.path.join(builder.base, folder))
            if (entries := list_folder(path)).folders:
                add_class_folders(builder, folder, entries, split)
        if len(builder) > before:
            continue
        if entries.images and (source := add_flat_split(builder, folder, entries.images, split)):
            layout += f", {SPLITS[split]} labelled by {source}"
            continue
        builder.problems[SPLITS[split]] = f"There are no images in {path}."
        if entries.images:
            builder.problems[SPLITS[split]] = (
                f"{path} is a flat folder of images with no labels. {_HOW_TO_LABEL} For ImageNet, "
                "put ILSVRC2012_devkit_t12.tar.gz or LOC_val_solution.csv beside it."
            )
        if split == TEST and len(splits) > 1:
            builder.warnings.append(f"{path} has no labelled images, and is not used.")
    return layout
