"""Proposing the layout of a root, as far as the keys leave it open. It adds no image."""

import os
from dataclasses import dataclass, field
from itertools import islice

from classifiers.data.sources import storage
from classifiers.data.sources.catalog import (
    TRAIN,
    VAL,
    CatalogBuilder,
    dev_is_a_split,
    split_in_name,
    split_named,
)
from classifiers.data.sources.folders import has_class_folders
from classifiers.data.sources.guess_parquet import find_parquet, is_parquet
from classifiers.data.sources.guess_tables import (
    Found,
    find_tables,
    find_tables_in_splits,
    is_likely_table,
    table_names,
)
from classifiers.data.sources.locate import Locator
from classifiers.data.sources.options import COLUMN_KEYS, ReadOptions
from classifiers.data.sources.published import KAGGLE_IMAGES, is_food101
from classifiers.data.sources.shards import find_shards, is_pack
from classifiers.data.sources.table import read_table
from classifiers.data.sources.walk import IMAGE_SUFFIXES, Entries, holds_images, list_folder
from classifiers.errors import UserError, require, some_of

_NOT_TABLES = {
    (
        ".zip",
        ".gz",
        ".tgz",
        ".7z",
        ".rar",
    ): "is an archive that is not read in place, as a zip of a "
    "dataset is. Unpack it, and give the folder.",
    (".xlsx", ".xls", ".ods", ".numbers"): "is a spreadsheet. Save it as CSV.",
    IMAGE_SUFFIXES: "is one image. Give the folder of the dataset.",
}


@dataclass
class Plan:
    """A layout's name, and the arguments of its reader."""

    layout: str
    splits: dict[int, str] = field(default_factory=dict)  # the folder of each
    tables: list[Locator] = field(default_factory=list)
    shards: dict[str, int] = field(default_factory=dict)  # the split of each
    parquet: list[str] = field(default_factory=list)


def propose_for_file(builder: CatalogBuilder, file: str, options: ReadOptions) -> Plan:
    for suffixes, advice in _NOT_TABLES.items():
        require(not file.lower().endswith(suffixes), f"{file} {advice}")
    layout = "shards" if file.endswith(".tar") else "table"
    layout = "parquet" if is_parquet(file) or options.layout == "parquet" else layout
    require(
        options.layout in ("auto", layout),
        f"{file} is a file, but layout={options.layout} reads a folder.",
    )
    if layout == "shards":
        return Plan(layout, shards={os.path.basename(file): TRAIN})
    if layout == "parquet":
        return Plan(layout, parquet=[os.path.basename(file)])
    builder.watch(file)
    return Plan(layout, tables=[Locator(builder, read_table(file, options)._replace(split=None))])


def propose_for_folder(builder: CatalogBuilder, options: ReadOptions) -> Plan:
    """Moves `builder.base` down to the dataset."""
    if files := _find_parquet(builder, options):
        return Plan("parquet", parquet=files)
    passed_over = _unwrap(builder, options)
    base, layout = builder.base, options.layout
    entries = list_folder(base)
    if layout == "pack" or (layout == "auto" and is_pack(base)):
        return Plan("pack")
    splits = find_splits(base, entries, labelled_flat=options.label_pattern is not None)
    if layout in ("auto", "shards"):
        if shards := find_shards(builder, entries, splits, is_stated=layout == "shards"):
            return Plan("shards", shards=shards)
        require(layout == "auto", f"{base} has no .tar files, which layout=shards reads.")
    if layout == "auto" and options.label_pattern:
        layout = "pattern"
    if layout == "food101" or (layout == "auto" and is_food101(base)):
        require(is_food101(base), f"layout=food101 needs images/ and meta/train.txt in {base}.")
        return Plan("food101")
    if layout != "table" and storage.is_folder(images := os.path.join(base, KAGGLE_IMAGES)):
        builder.watch(images)
        inside = find_splits(images, list_folder(images))
        splits = {split: f"{KAGGLE_IMAGES}/{name}" for split, name in inside.items()}
        return Plan("class_folders" if layout == "auto" else layout, splits)
    if layout in ("auto", "table"):
        found = _find_tables(builder, entries, splits, options)
        if found.tables:
            builder.warnings += found.warnings
            return Plan("table", tables=found.tables)
        require(layout == "auto", f"{base} has no table of labels, which layout=table reads.")
        layout = "class_folders"
        builder.warnings += [
            f"The folders are the classes, since {error} To read a table, set layout=table."
            for error in passed_over + found.failures
        ]
    others = [name for name in entries.folders if splits and name not in splits.values()]
    if unused := [name for name in others if holds_images(os.path.join(base, name))]:
        builder.warnings.append(f"Folders not named as a split are left out: {some_of(unused)}.")
    return Plan(layout, splits)


def _find_parquet(builder: CatalogBuilder, options: ReadOptions) -> list[str]:
    """Files that hold the images, or else those that list images which nothing else labels."""
    base, is_stated = builder.base, options.layout == "parquet"
    if not is_stated and (options.layout != "auto" or is_pack(base)):
        return []
    files = find_parquet(builder, is_stated)
    require(files or not is_stated, f"{base} has no .parquet files, which layout=parquet reads.")
    if files or options.label_pattern:
        return files
    builder.watch(base)
    entries = list_folder(base)
    files = list(filter(is_parquet, entries.others))
    if not files or len(entries.folders) > 1 or table_names(entries):
        return []
    insides = [entries, *(list_folder(os.path.join(base, name)) for name in entries.folders)]
    has_more = any(name.endswith(".tar") for inside in insides for name in inside.others)
    return [] if has_more or any(e.folders or table_names(e) for e in insides[1:]) else files


def find_splits(root: str, entries: Entries, labelled_flat: bool = False) -> dict[int, str]:
    """The split folders, by split. Empty if the folders are classes, even one named "train".

    `labelled_flat`: whether images need no class folders to have labels.
    """
    named = [name for name in entries.folders if split_named(name, dev=False) is not None]
    dev = _find_dev(root, entries, labelled_flat)
    if not named:  # `training_set` and `test_set`, if they come as a pair
        named = [name for name in entries.folders if split_in_name(name) is not None]
        kinds = list(map(split_in_name, named + dev))
        if TRAIN not in kinds or not 1 < len(kinds) == len(set(kinds)):
            return {}
    others = [name for name in entries.folders if name not in named + dev]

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
    return splits | {VAL: dev[0]} if dev and TRAIN in splits else splits


def _find_dev(root: str, entries: Entries, labelled_flat: bool) -> list[str]:
    """The folder `dev`, if it has labelled images. Otherwise it is a class, or not data at all."""
    if not dev_is_a_split(entries.folders):
        return []
    name = min((n for n in entries.folders if split_in_name(n, dev=True) == VAL), key=len)
    inside = list_folder(path := os.path.join(root, name))
    if any(file.endswith(".tar") for file in inside.others):
        return [name]
    has_list = any(map(is_likely_table, table_names(inside))) or any(
        split_in_name(file, dev=True) == VAL for file in table_names(entries)
    )
    is_labelled = labelled_flat or has_list or len(inside.folders) >= len(inside.images)
    return [name] if is_labelled and holds_images(path) else []


def _wants_table(options: ReadOptions) -> bool:
    has_keys = options.stated((*COLUMN_KEYS, "label_separator")) and not options.label_pattern
    return options.layout == "table" or (options.layout == "auto" and bool(has_keys))


def _unwrap(builder: CatalogBuilder, options: ReadOptions) -> list[UserError]:
    """Steps into the lone folder that unpacking an archive leaves around a dataset.

    Returns why the tables on the way are not the labels.
    """
    failures: list[UserError] = []
    for _ in range(4):
        builder.watch(base := builder.base)
        entries = list_folder(base)
        is_known = is_food101(base) or storage.is_folder(os.path.join(base, KAGGLE_IMAGES))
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
        if is_class or not (inside.folders or has_lists):
            break
        if options.layout in ("auto", "table") and not options.label_pattern:
            found = find_tables(CatalogBuilder(base), entries, options, True)
            is_last = table_names(entries) and not _has_table_files(paths[0], inside)
            if found.tables or (_wants_table(options) and is_last):
                break
            failures += found.failures
        builder.base = paths[0]
    return failures


def _has_table_files(folder: str, entries: Entries) -> bool:
    splits = find_splits(folder, entries).values()
    below = (list_folder(os.path.join(folder, name)) for name in splits)
    return any(map(table_names, [entries, *below]))


def _find_tables(
    builder: CatalogBuilder, entries: Entries, splits: dict[int, str], options: ReadOptions
) -> Found:
    """Raises why a table cannot be read, unless class folders can take its place."""
    is_wanted = _wants_table(options)
    labelled = [name for name in splits.values() if has_class_folders(builder, name)]
    has_classes = bool(labelled) and (TRAIN not in splits or splits[TRAIN] in labelled)
    if has_classes and not is_wanted:
        insides = (list_folder(os.path.join(builder.base, name)) for name in labelled)
        if all(len(inside.folders) == 1 and table_names(inside) for inside in insides):
            return find_tables_in_splits(builder, splits, options)  # as with `train/photos/`
        return Found([], [], [])
    may_have_class_folders = not splits and len(entries.folders) > 1
    found = find_tables(builder, entries, options, may_have_class_folders)
    if may_have_class_folders:
        if found.tables or not is_wanted:
            return found
        found = find_tables(builder, entries, options, False)
    if splits and not found.tables:
        inside = find_tables_in_splits(builder, splits, options)
        found = inside._replace(failures=found.failures + inside.failures)
    labels_training = any(own.table.split in (None, TRAIN) for own in found.tables)
    if has_classes and options.layout == "auto" and found.tables and not labels_training:
        return Found([], [], [])  # the keys are those of a flat split's list
    if found.failures and not found.tables:
        raise found.failures[0]
    return found
